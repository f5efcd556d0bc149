"""Compares each CPU kernel's values and gradients with those of the reference operation."""

import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.devices import force_kernel_threads
from trainables import ops
from trainables.ops import Dropout, Residual, cpu, reference
from trainables.ops.backend import MAX_SAVED_WEIGHTS, REFERENCE, Backend
from trainables.ops.cpu import threads, tiling
from trainables.ops.parameters import Gradients, ParameterLayout

sizes = st.integers(1, 3)


@pytest.fixture(autouse=True, scope="module")
def poison_uninitialised_memory():
    """With deterministic algorithms, torch fills new tensors with NaN. Scratch is then renewed."""
    torch.use_deterministic_algorithms(True)
    with mock.patch.object(tiling._Scratch, "acquire", lambda _, __, size: torch.empty(size)):
        yield
    torch.use_deterministic_algorithms(False)


def assert_agrees(operation, *shapes, scale=1.0, tolerance=2e-5):
    generator = torch.Generator().manual_seed(0)
    inputs = [scale * torch.randn(shape, generator=generator) for shape in shapes]

    def compute_outputs(backend, dtype=torch.float32):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = operation(backend, *leaves)
        with torch.no_grad():
            inference = operation(backend, *leaves)
        d_out = torch.randn(out.shape, generator=generator.manual_seed(1)).to(dtype)
        return [out, inference, *torch.autograd.grad(out, leaves, d_out)]

    with force_kernel_threads(3):
        threaded = compute_outputs(cpu)
    with Backend(REFERENCE, "cpu").activate():
        fp64 = compute_outputs(ops, torch.float64)
    for *actual, expected in zip(compute_outputs(cpu), threaded, fp64, strict=True):
        error = (torch.stack(actual) - expected).abs().max()
        assert error <= tolerance * max(1, expected.abs().max())


def build_dropout(run_count, salt, rate):
    return Dropout(torch.arange(run_count) * 2**40 - 7, salt, rate) if rate else None


rates = st.sampled_from([0, 0.1, 0.7])


@given(sizes, sizes, st.integers(1, 13), st.integers(1, 9), st.integers(1, 70), rates, st.data())
def test_attention_block_matches_reference(run_count, heads, width, batch_size, length, rate, data):
    norm_first, causal, rotary = (data.draw(st.booleans()) for _ in range(3))
    m = heads * (width + 3 & -2 if rotary else width) * (4 if heads * width < 4 else 1)
    dropouts = build_dropout(run_count, 1, rate), build_dropout(run_count, -(2**63), rate)

    def apply(ops, x, *w):
        residual = Residual(w[:2], 1e-5, norm_first, dropouts[0])
        options = heads, length, causal, dropouts[1], rotary
        return ops.attention_block(x, residual, (w[2] / m**0.5, w[3]), w[4:], *options)

    shapes = (m, batch_size * length), (m,), (m,), (3 * m, m), (3 * m,), (m, m), (m,)
    assert_agrees(apply, *[(run_count, *shape) for shape in shapes], tolerance=1e-4)


@given(sizes, st.integers(4, 150), st.integers(1, 230), st.integers(1, 600), rates, st.data())
def test_mlp_block_matches_reference(run_count, m, hidden_size, token_count, rate, data):
    norm_first, tanh = data.draw(st.booleans()), data.draw(st.booleans())

    def apply(ops, x, *w):
        residual = Residual(w[:2], 1e-5, norm_first, build_dropout(run_count, 5, rate))
        return ops.mlp_block(x, residual, w[2:4], w[4:], tanh)

    shapes = (m, token_count), (m,), (m,), (hidden_size, m), (hidden_size,), (m, hidden_size), (m,)
    assert_agrees(apply, *[(run_count, *shape) for shape in shapes], scale=0.5, tolerance=1e-4)


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(("causal", "rate"), [(False, 0), (True, 0), (True, 0.3)])
def test_attention_recomputes_the_weights_of_long_sequences(causal, rate, width):
    heads, dropout = 4, build_dropout(2, 3, rate)
    length = MAX_SAVED_WEIGHTS // heads + 3
    attend = lambda ops, qkv: ops.attention(qkv, heads, length, causal, dropout)  # noqa: E731
    assert_agrees(attend, (2, 3 * heads * width, 2 * length))


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize(("causal", "rate"), [(False, 0), (True, 0.3)])
def test_narrow_attention_matches_reference(causal, rate, width):
    dropout = build_dropout(2, 3, rate)
    attend = lambda ops, qkv: ops.attention(qkv, 2, 37, causal, dropout)  # noqa: E731
    assert_agrees(attend, (2, 6 * width, 3 * 37))


@given(st.floats(1e-9, 0.999), st.integers(-(2**63), 2**63 - 1))
def test_dropout_matches_reference(rate, salt):
    dropout = build_dropout(2, salt, rate)
    assert_agrees(lambda ops, x: ops.apply_dropout(x, dropout), (2, 5, 300), tolerance=1e-6)


@given(sizes, st.integers(1, 9), sizes, st.integers(1, 20))
def test_mean_squared_error_matches_reference(run_count, batch_size, length, output_count):
    targets = torch.randn(shape := (run_count, batch_size, length, output_count))
    assert_agrees(lambda ops, x: ops.mean_squared_error(x.flip(1), targets), shape)


@pytest.mark.parametrize("targets", [torch.randn(2, 3, 1, 1), torch.arange(24).view(2, 3, 4, 1)])
def test_mean_squared_error_broadcasts_and_promotes_targets(targets):
    predictions = torch.randn(2, 3, 4, 1)
    expected = (predictions - targets).square().mean((1, 2, 3))
    torch.testing.assert_close(ops.mean_squared_error(predictions, targets), expected)


@given(sizes, st.integers(1, 20), st.integers(1, 7), st.integers(1, 40), st.integers(0, 3))
def test_add_positions_matches_reference(run_count, m, batch_size, length, unused_count):
    shapes = (run_count, m, batch_size * length), (run_count, length + unused_count, m)
    assert_agrees(lambda ops, x, table: ops.add_positions(x, table, length), *shapes)


@given(sizes, st.integers(1, 9), st.integers(1, 7), st.integers(1, 40), st.integers(1, 5))
def test_select_positions_matches_reference(run_count, m, batch_size, length, stride):
    select = lambda ops, x: ops.select_positions(x.mT, length, stride)  # noqa: E731
    assert_agrees(select, (run_count, batch_size * length, m), tolerance=0)


def test_add_positions_rejects_short_table():
    with pytest.raises(ValueError, match="sequences of length 5"):
        cpu.add_positions(torch.ones(2, 3, 10), torch.ones(2, 4, 3), 5)


def test_wide_linear_matches_reference():
    """Its inner dimensions are split, and its weights have a stride that conflicts in cache."""
    assert_agrees(lambda ops, *x: ops.linear(*x), (2, 256, 300), (2, 192, 256), (2, 192))


def test_parameter_that_is_used_twice_gets_both_gradients():
    layout = ParameterLayout({"weight": (3, 3), "bias": (3,)})
    weights, x = torch.randn(2, 12), torch.randn(2, 3, 20)

    def compute_gradients(ops):
        parameters = [view.detach().requires_grad_() for view in layout.split(weights).values()]
        gradients = Gradients(parameters, layout)
        gradients.backpropagate(ops.linear(ops.linear(x, *parameters), *parameters).sum((1, 2)))
        return gradients.concatenate()

    torch.testing.assert_close(compute_gradients(cpu), compute_gradients(reference))


@given(sizes, sizes, st.integers(1, 37), sizes, st.integers(1, 70), st.booleans())
def test_attention_matches_reference(run_count, head_count, width, batch_size, length, causal):
    shape = run_count, 3 * head_count * width, batch_size * length
    assert_agrees(lambda ops, qkv: ops.attention(qkv, head_count, length, causal), shape)


@given(sizes, sizes, st.integers(1, 37), sizes, st.integers(1, 70))
def test_linear_attention_matches_reference(run_count, head_count, width, batch_size, length):
    shape = run_count, 3 * head_count * width, batch_size * length
    assert_agrees(lambda ops, qkv: ops.linear_attention(qkv, head_count, length), shape)


@given(sizes, sizes, st.integers(1, 9), st.integers(1, 7), st.integers(1, 70))
def test_rotate_matches_reference(run_count, head_count, half_width, batch_size, length):
    shape = run_count, 6 * head_count * half_width, batch_size * length
    assert_agrees(lambda ops, qkv: ops.rotate(qkv, head_count, length), shape)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_matches_reference_with_large_scores(causal):
    attend = lambda ops, qkv: ops.attention(qkv, 2, 21, causal)  # noqa: E731
    assert_agrees(attend, (2, 24, 42), scale=10, tolerance=1e-4)


@given(sizes, st.integers(4, 70), st.integers(1, 70))
def test_layer_norm_matches_reference(run_count, channel_count, token_count):
    shapes = (run_count, channel_count, token_count), *[(run_count, channel_count)] * 2
    assert_agrees(lambda ops, *tensors: ops.layer_norm(*tensors, 1e-12), *shapes)


widths, token_counts = st.integers(1, 45), st.integers(1, 150)


@given(sizes, widths, widths, token_counts)
def test_linear_matches_reference(run_count, in_size, out_size, token_count):
    shapes = (in_size, token_count), (out_size, in_size), (out_size,)
    shapes = [(run_count, *shape) for shape in shapes]
    assert_agrees(lambda ops, *tensors: ops.linear(*tensors), *shapes)


def test_linear_accepts_transposed_and_sliced_tensors():
    def apply(ops, x, weight, bias):
        return ops.linear(x.mT, weight.mT, bias[:, :9]) + ops.linear(x.mT, weight.mT, bias[:, ::2])

    assert_agrees(apply, (2, 20, 5), (2, 5, 9), (2, 18))


def test_linear_rejects_mismatched_input_size():
    with pytest.raises(ValueError, match="weight is 9 x 5 for each run; expected 9 x 6"):
        cpu.linear(torch.ones(2, 6, 20), torch.ones(2, 9, 5), torch.ones(2, 9))


@given(sizes, widths, widths, token_counts, st.booleans())
def test_mlp_matches_reference(run_count, m, hidden_size, token_count, tanh):
    shapes = (m, token_count), (hidden_size, m), (hidden_size,), (m, hidden_size), (m,)
    shapes = [(run_count, *shape) for shape in shapes]
    assert_agrees(lambda ops, x, *w: ops.mlp(x, w[:2], w[2:], tanh), *shapes, scale=0.5)


def apply_gelu(ops, x, tanh):
    """Apply GELU through an MLP with identity layers."""
    run_count, m, _ = x.shape
    identity = torch.eye(m, dtype=x.dtype).expand(run_count, m, m), x.new_zeros(run_count, m)
    return ops.mlp(x, identity, identity, tanh)


@given(st.integers(1, 500), st.booleans(), st.sampled_from([0.01, 1, 3, 100]))
def test_gelu_matches_reference(size, tanh, scale):
    assert_agrees(partial(apply_gelu, tanh=tanh), (1, 1, size), scale=scale, tolerance=3e-6)


@pytest.mark.parametrize("backend", [cpu, reference])
def test_adam_matches_torch_with_per_run_lr_and_decay(backend):
    torch.manual_seed(0)
    weights, (exp_avg, exp_avg_sq) = torch.randn(2, 37), torch.zeros(2, 2, 37)
    gradients = Gradients([weights], ParameterLayout({"all": (37,)}))
    expected = [row.clone() for row in weights]
    groups = [{"params": expected[:1], "weight_decay": 0.1}, {"params": expected[1:], "lr": 3e-2}]
    adam, (lr, decay) = torch.optim.Adam(groups, lr=1e-2), torch.tensor([[1e-2, 3e-2], [0.1, 0]])
    config = reference.AdamConfig()
    for step in torch.arange(30):
        expected[0].grad, expected[1].grad = grads = torch.randn(2, 37)
        gradients.autograd_results = [grads]
        backend.adam_step(weights, gradients, exp_avg, exp_avg_sq, lr, decay, step, config, None)
        adam.step()
    torch.testing.assert_close(weights, torch.stack(expected))


@pytest.mark.parametrize("causal", [False, True])
def test_kernels_propagate_nan_only_within_its_run(causal):
    x, ones = torch.randn(2, 6, 42), torch.ones(2, 6)
    x[0, :, 1:] = torch.nan
    x.requires_grad_()
    outputs = [apply_gelu(cpu, x, causal), cpu.layer_norm(x, ones, ones, 1e-5)]
    for out in [*outputs, cpu.attention(x, 1, 21, causal), cpu.attention(x, 1, 6, causal)]:
        for values in (out, *torch.autograd.grad(out, x, out.detach())):
            assert values[0].isnan().any()
            assert values[1].isfinite().all()


def test_launch_spans_runs_concurrently_and_raises_worker_error():
    barrier, spans = threading.Barrier(3, timeout=30), []

    def kernel(span):
        barrier.wait()
        spans.append(span)
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    with force_kernel_threads(3), pytest.raises(MemoryError):
        threads.launch_spans([partial(kernel, span) for span in range(3)])
    assert sorted(spans) == [0, 1, 2]


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=5), st.integers(0, 40))
def test_hash_and_draws_equal_reference_bitwise(keys, count):
    keys = torch.tensor(keys)
    assert torch.equal(cpu.hash_splitmix64(keys), reference.hash_splitmix64(keys))
    expected = reference.draw_signed_uniform(keys, count)
    assert torch.equal(cpu.draw_signed_uniform(keys, count), expected)


def test_draw_signed_uniform_compiles_no_model_kernel(shell, tmp_path):
    script = "import torch, trainables.ops as ops; ops.draw_signed_uniform(torch.arange(3), 2)"
    shell(sys.executable, "-c", script, NUMBA_CACHE_DIR=str(tmp_path))
    compiled = {file.name.split(".")[0] for file in tmp_path.rglob("*.nbc")}
    assert compiled == {"hashing"}


@pytest.mark.slow
def test_kernels_run_without_avx_or_system_compiler(shell, tmp_path):
    """Numba targets baseline x86-64 or Arm, and PATH is empty."""
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "PATH": ""}
    assert "passed" in shell(sys.executable, "-m", "pytest", __file__, **environment).stdout
