"""Each Triton kernel against the float64 reference: on a GPU, or else under the interpreter."""

import itertools
from collections import defaultdict
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.devices import TRITON_DEVICE

pytest.importorskip("triton")

from tests.support.offline_compiler import select_first_candidate
from trainables import ops
from trainables.ops import reference
from trainables.ops.backend import select_training_backend
from trainables.ops.cuda import adam, chained_blocks, hashing, tiles
from trainables.ops.cuda.candidates import CANDIDATES, CHAINED
from trainables.ops.cuda.matmul import MatmulTiles, launch_matmul
from trainables.ops.cuda.verification import Probe
from trainables.ops.parameters import ALIGNMENT, Gradients, ParameterLayout
from trainables.ops.precision import to_tf32, use_forward_precision

DEVICE = torch.device(TRITON_DEVICE)
TOLERANCES = {"fp32": 2e-5, "tf32": 1e-2, "bf16": 5e-2}
RUNS = 2

precisions = st.sampled_from(["fp32", "fp32", "tf32", "bf16"])
rates, flags = st.sampled_from([0, 0.3]), st.booleans()
few_examples = settings(max_examples=4)
candidate_indices = defaultdict(itertools.count)


def allocate(*shape):
    return torch.empty(RUNS, *shape, device=DEVICE)


def allocate_layer(inputs, outputs):
    return allocate(outputs, inputs), allocate(outputs)


def make_dropout(rate, salt=-(2**62) - 5):
    return ops.Dropout(torch.tensor([-7, 2**61], device=DEVICE), salt, rate) if rate else None


def make_residual(width, norm_first, rate):
    norm = allocate(width), allocate(width)
    return ops.Residual(norm, 1e-5 if norm_first else 1e-12, norm_first, make_dropout(rate, 11))


def assert_candidates_match(operation, *arguments, precision="fp32"):
    """The probe replaces the tensors with random ones, and compares outputs and gradients.

    The interpreter is slow, so there successive calls take turns among the candidates.
    """
    with use_forward_precision(precision, DEVICE):
        probe = Probe(operation.__wrapped__, arguments)
        candidates = list(CANDIDATES[operation.__name__](*arguments).items())
        candidates = [(label, kernel) for label, kernel in candidates if label != CHAINED]
        if DEVICE.type == "cpu":
            candidates = [candidates[next(candidate_indices[operation]) % len(candidates)]]
        for label, kernel in candidates:
            assert probe.verify(kernel) < TOLERANCES[precision], label


@few_examples
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 200), precisions)
@example(130, 140, 300, "fp32")
def test_linear_matches_reference(inputs, outputs, tokens, precision):
    layer = allocate_layer(inputs, outputs)
    assert_candidates_match(ops.linear, allocate(inputs, tokens), *layer, precision=precision)


@few_examples
@given(st.integers(1, 40), st.integers(1, 160), st.integers(1, 150), flags, precisions)
def test_mlp_matches_reference(width, hidden, tokens, tanh, precision):
    layers = allocate_layer(width, hidden), allocate_layer(hidden, width)
    assert_candidates_match(ops.mlp, allocate(width, tokens), *layers, tanh, precision=precision)


@few_examples
@given(st.integers(4, 300), st.integers(1, 100))
def test_layer_norm_matches_reference(width, tokens):
    norm = allocate(width), allocate(width)
    assert_candidates_match(ops.layer_norm, allocate(width, tokens), *norm, 1e-12)


@few_examples
@given(st.integers(1, 2), st.integers(1, 40), st.integers(2, 40), flags, rates, precisions)
@example(1, 20, 75, True, 0.3, "fp32")
@example(3, 3, 13, False, 0.3, "fp32")
def test_attention_matches_reference(heads, head_dim, length, causal, rate, precision):
    qkv = allocate(3 * heads * head_dim, 2 * length)
    arguments = qkv, heads, length, causal, make_dropout(rate)
    assert_candidates_match(ops.attention, *arguments, precision=precision)


@few_examples
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70))
def test_rotate_matches_reference(heads, half_width, length):
    assert_candidates_match(ops.rotate, allocate(6 * heads * half_width, 2 * length), heads, length)


@few_examples
@given(
    st.integers(4, 50), st.integers(1, 200), st.integers(1, 150), flags, flags, rates, precisions
)
@example(20, 3, 40, True, True, 0, "fp32")
def test_mlp_block_matches_reference(width, hidden, tokens, tanh, norm_first, rate, precision):
    layers = allocate_layer(width, hidden), allocate_layer(hidden, width)
    arguments = allocate(width, tokens), make_residual(width, norm_first, rate), *layers, tanh
    assert_candidates_match(ops.mlp_block, *arguments, precision=precision)


@few_examples
@given(st.integers(2, 3), st.integers(2, 12), st.integers(1, 30), flags, flags, rates, precisions)
@example(4, 1, 20, False, False, 0, "fp32")
@example(1, 24, 70, True, True, 0.3, "fp32")
def test_attention_block_matches_reference(
    heads, head_dim, length, causal, norm_first, rate, precision
):
    width = heads * head_dim
    x, residual = allocate(width, 2 * length), make_residual(width, norm_first, rate)
    layers = allocate_layer(width, 3 * width), allocate_layer(width, width)
    arguments = x, residual, *layers, heads, length, causal, make_dropout(rate)
    assert_candidates_match(ops.attention_block, *arguments, precision=precision)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("rate", "precision"), [(0, "fp32"), (0.3, "bf16")])
def test_chained_blocks_match_reference(monkeypatch, norm_first, rate, precision):
    monkeypatch.setattr(ops.cuda, "select_kernel", select_first_candidate)
    x, residual = allocate(20, 12), make_residual(20, norm_first, rate)
    attention = allocate_layer(20, 60), allocate_layer(20, 20), 1, 12, True, None, bool(rate)
    mlp = allocate_layer(20, 30), allocate_layer(30, 20), True
    backend = select_training_backend(DEVICE.type, "triton")
    with use_forward_precision(precision, DEVICE), backend.activate():
        for name, arguments in {"attention_block": attention, "mlp_block": mlp}.items():
            probe = Probe(getattr(ops, name).__wrapped__, (x, residual, *arguments))
            assert probe.verify(getattr(chained_blocks, name)) < TOLERANCES[precision]


@few_examples
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 40), st.integers(1, 9))
def test_add_positions_matches_reference(width, length, unused_count, batch_size):
    table = allocate(length + unused_count, width)
    assert_candidates_match(ops.add_positions, allocate(width, batch_size * length), table, length)


@few_examples
@given(st.integers(1, 60), st.integers(1, 40), st.integers(1, 3))
def test_mean_squared_error_matches_reference(batch_size, length, outputs):
    assert_candidates_match(ops.mean_squared_error, *2 * [allocate(batch_size, length, outputs)])


def test_excess_partial_sums_are_added_before_the_optimizer_reads_them(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_SPLITS", 2)
    arguments = allocate(5, 200), allocate(5), allocate(5), 1e-5
    assert_candidates_match(ops.layer_norm, *arguments)
    outputs = tiles.GradientOutputs(arguments[1:3], split_count=3)
    assert [buffer.partial_sums.shape[1] for buffer in outputs.buffers] == [1, 1]


PRODUCT_TILES = {
    "fp16": MatmulTiles(64, 64, 32, 4, 2, "fp16"),
    "tf32": MatmulTiles(64, 64, 32, 4, 2, "tf32"),
}


def multiply(a, b, plane_type, precision):
    a, b, out = a.to(DEVICE), b.to(DEVICE), allocate(a.shape[1], b.shape[2])
    launch_matmul(a, b, (out, out.stride(0)), PRODUCT_TILES[plane_type], precision)
    return out.cpu()


@pytest.mark.parametrize("plane_type", PRODUCT_TILES)
@given(st.integers(-24, 24), st.integers(-24, 24), st.sampled_from([0, 1e-4, 1, 1e4]))
@example(0, 0, 1e4)
@settings(max_examples=12)
def test_fp32_product_is_accurate_at_any_scale(plane_type, a_exponent, product_exponent, factor):
    """Rows differ in size by 10^4, and one tile of the depth differs from the others."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, RUNS, 96, 96, generator=generator)
    b_exponent = max(-24, min(24, product_exponent - a_exponent))
    a, b = a[:, :16] * 10.0**a_exponent * torch.logspace(-2, 2, 16)[:, None], b * 10.0**b_exponent
    a[..., 32:64] *= factor
    expected = a.double() @ b[..., :16].double()
    errors = multiply(a, b[..., :16], plane_type, "fp32") - expected
    assert (errors.norm(dim=2) / expected.norm(dim=2)).max() < 1e-6


@pytest.mark.parametrize("plane_type", PRODUCT_TILES)
def test_tf32_product_rounds_its_factors(plane_type):
    """Truncation would shrink each product of positive factors by 7e-4."""
    a, b = 1 + torch.rand(2, RUNS, 64, 64, generator=torch.Generator().manual_seed(0))
    actual = multiply(a, b, plane_type, "tf32")
    torch.testing.assert_close(actual, to_tf32(a) @ to_tf32(b), rtol=5e-5, atol=0)
    assert (actual / (a @ b)).mean() == pytest.approx(1, abs=2e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("plane_type", PRODUCT_TILES)
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_product_does_not_hide_a_divergence(plane_type, precision, value):
    a, b = torch.ones(2, RUNS, 16, 16)
    a[0, 3, 5] = value
    out = multiply(a, b, plane_type, precision)
    assert not out[0, 3].isfinite().any()
    assert (out[1] == 16).all()


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=5), st.integers(1, 400))
def test_draws_have_the_reference_bits(keys, count):
    keys = torch.tensor(keys)
    assert torch.equal(
        hashing.hash_splitmix64(keys.to(DEVICE)).cpu(), reference.hash_splitmix64(keys)
    )
    draws = hashing.draw_signed_uniform(keys.to(DEVICE), count)
    assert torch.equal(draws.cpu(), reference.draw_signed_uniform(keys, count))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_the_cpu_mask(rate):
    x, dropout = torch.ones(RUNS, 7, 3000), make_dropout(rate)
    expected = dropout._replace(keys=dropout.keys.cpu())(x)
    torch.testing.assert_close(hashing.apply_dropout(x.to(DEVICE), dropout).cpu(), expected)


def test_adam_matches_torch_with_a_rate_and_decay_for_each_run():
    torch.manual_seed(0)
    randn = partial(torch.randn, device=DEVICE)
    layout = ParameterLayout({"a": (3, 700), "b": (5,)}, ALIGNMENT)
    weights = layout.concatenate([randn(RUNS, size) for size in layout.sizes])
    gradients = Gradients(list(layout.split(weights).values()), layout)
    exp_avg, exp_avg_sq = weights.new_zeros(2, *weights.shape)
    lr, decay = torch.tensor([[1e-2, 3e-2], [0.1, 0]], device=DEVICE)
    expected = [row.clone() for row in weights]
    groups = [
        {"params": [row], "lr": float(lr[run]), "weight_decay": float(decay[run])}
        for run, row in enumerate(expected)
    ]
    optimizer, config = torch.optim.Adam(groups), reference.AdamConfig()
    for step in torch.arange(12, device=DEVICE):
        for buffer, size, splits in zip(gradients.buffers, layout.sizes, (1, 6), strict=True):
            buffer.acquire(splits)[..., :size] = randn(RUNS, splits, size)
        for row, grad in zip(expected, gradients.concatenate(), strict=True):
            row.grad = grad
        optimizer.step()
        adam.adam_step(weights, gradients, exp_avg, exp_avg_sq, lr, decay, step, config, None)
    torch.testing.assert_close(weights, torch.stack(expected))
