"""The Triton backend as a whole: training, launches, compilation and tuning."""

import itertools
import json
import re
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.execution.failures import classify_error
from tests.support.devices import TRITON_DEVICE
from tests.support.environments import ROOT
from tests.support.offline_compiler import select_first_candidate
from trainables import ops
from trainables.cell import Cell
from trainables.checks.gpu import check_case
from trainables.ops import cuda, reference
from trainables.ops.backend import Backend, select_training_backend
from trainables.ops.cuda import candidates, rejections, tuning, verification
from trainables.ops.errors import KernelFaultError
from trainables.ops.parameters import ALIGNMENT, Gradients, ParameterLayout
from trainables.ops.precision import to_tf32
from trainables.training.pack import GPU_CHUNK_SIZE, Pack

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most for one block, from the CUDA programming guide."""
BACKENDS = "triton", "reference"
TINY = {"l": 1, "batch_size": 1}
QUERY = TINY | {"task": "linear_regression", "d": 2, "prompt_format": "query_only", "m": 6, "h": 1}
OPTIONS = [
    {"positions": "rotary", "mlp_ratio": 0, "optimizer": "adamw", "max_grad_norm": 1},
    {"model": "linear_attention", "optimizer": "sgd"},
    {"model": "mlp"},
]
REGRESSION = TINY | {"task": "linear_regression", "d": 3, "points": 5, "m": 12, "h": 1}
RAMPS = {"dims": {"start": 2, "interval": 3}, "points": {"start": 3, "interval": 3}}


@pytest.fixture(autouse=True)
def reset_tuner(monkeypatch):
    monkeypatch.setattr(tuning, "_choices", {})
    monkeypatch.setattr(rejections, "_logged", set())


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"task": "normal_means", "m": 6, "h": 2, "n": 7, "dropout": 0.1},
        pytest.param(REGRESSION | {"curriculum": RAMPS}, marks=pytest.mark.slow),
        *(pytest.param(QUERY | options, marks=pytest.mark.slow) for options in OPTIONS),
    ],
    ids=["encoder with dropout", "gpt2 with a curriculum", "rotary", "linear_attention", "mlp"],
)
def test_pack_matches_the_cpu_and_resumes_exactly(settings):
    verdicts = check_case(settings, TRITON_DEVICE, "triton", step_count=6)
    assert [verdict for verdict in verdicts if not verdict.has_passed] == []
    assert len(verdicts) >= 8


class LaunchCounter(TorchDispatchMode):
    """Counts the torch operations that would launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and not re.search("empty|_unsafe_view", str(operation)):
            self.counts[str(operation)] += 1
        return operation(*args, **kwargs or {})


def test_step_of_16_4_4_has_at_most_40_launches(monkeypatch):
    runs = [Cell.from_config({"task": "normal_means", "m": 16, "k": k}) for k in (2, 4)]
    pack, counter = Pack(runs, TRITON_DEVICE, backend_name="triton"), LaunchCounter()
    pack.captured_chunk.capture = None
    monkeypatch.setattr(cuda, "select_kernel", select_first_candidate)
    monkeypatch.setattr(cuda, "_passes_self_test", lambda *_: True)
    count_launch = lambda kernel, *_, **__: counter.counts.update([kernel.fn.__name__])  # noqa: E731
    monkeypatch.setattr(type(cuda.adam._adam_kernel), "run", count_launch)
    pack.train_chunk()  # It allocates the buffers of the gradients.
    counter.counts.clear()
    with counter:
        assert pack.train_chunk() == GPU_CHUNK_SIZE
    assert counter.counts["_short_attention_block_backward_kernel"] == 4 * GPU_CHUNK_SIZE
    assert counter.counts["_signed_uniform_kernel"] == 2
    assert counter.counts.total() <= 40 * GPU_CHUNK_SIZE, counter.counts


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_every_kernel_compiles_within_shared_memory(shell, architecture, precision):
    script = ROOT / "tests/support/offline_compiler.py"
    out = shell(sys.executable, script, architecture, precision, TRITON_INTERPRET="0").stdout
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    shared_bytes = json.loads(out)
    assert set(shared_bytes) == set(re.findall(r"def (_\w+_kernel)\(", source))
    assert max(shared_bytes.values()) <= SHARED_BYTES[architecture], shared_bytes


def call_linear(token_count=20, is_forced=True):
    torch.manual_seed(0)
    arguments = [
        torch.randn(2, *shape, device=TRITON_DEVICE) for shape in ((9, token_count), (5, 9), (5,))
    ]
    backend = Backend("triton", TRITON_DEVICE, is_training=True, is_forced=is_forced)
    with backend.activate():
        torch.testing.assert_close(ops.linear(*arguments), reference.linear(*arguments))
    return backend


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    for module in (tuning, rejections):
        monkeypatch.setattr(module, "get_cache_directory", lambda _: tmp_path)


@pytest.fixture
def set_candidates(monkeypatch, empty_cache):
    return lambda **kernels: monkeypatch.setitem(
        candidates.CANDIDATES, "linear", lambda *_: kernels
    )


def fail_to_compile(*_):
    raise RuntimeError("Failed to find C compiler")


def round_to_tf32(x, weight, bias):
    return reference.linear(x + (to_tf32(x.detach()) - x.detach()), weight, bias)


def omit_bias_gradient(x, weight, bias):
    return reference.linear(x, weight, bias.detach() + 0 * bias)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (fail_to_compile, "C compiler"),
        (round_to_tf32, "relative error"),
        (omit_bias_gradient, "relative error"),
        (lambda *arguments: reference.linear(*arguments) * torch.nan, "relative error nan"),
    ],
)
def test_tuner_never_uses_a_faulty_kernel_and_logs_it_once(set_candidates, caplog, kernel, cause):
    set_candidates(faulty=kernel)
    assert [call_linear(count).label for count in (20, 20, 21)] == 3 * ["reference"]
    assert caplog.text.count(cause) == caplog.text.count("(faulty) is not used") == 1


@pytest.fixture
def set_times(monkeypatch):
    """Time the candidates, with a timer that runs each one and returns the next given value."""

    def set_values(*seconds):
        values = iter(seconds)
        monkeypatch.setattr(tuning, "_IS_TIMED", True)
        monkeypatch.setattr(tuning, "measure_gpu_seconds", lambda step: (step(), next(values))[1])

    return set_values


def test_tuner_chooses_the_fastest_correct_kernel_and_caches_it(set_candidates, set_times):
    calls = []

    def make_kernel(label, kernel=reference.linear):
        return lambda *arguments: calls.append(label) or kernel(*arguments)

    kernels = {label: make_kernel(label) for label in ("slow", "fast")}
    set_candidates(wrong=make_kernel("wrong", round_to_tf32), **kernels)
    set_times(3, 2)
    assert (call_linear().label, calls[-1]) == ("triton", "fast")
    calls.clear()
    tuning._choices.clear()  # As in a new process.
    assert (call_linear().label, calls) == ("triton", ["fast"])


def test_tuner_uses_the_reference_where_it_is_faster(set_candidates, set_times):
    set_candidates(correct=reference.linear)
    set_times(2, 1, 1, 2)
    assert [call_linear(count, is_forced=False).label for count in (20, 21)] == [
        "reference",
        "triton",
    ]


def test_tuner_tunes_the_parts_of_a_chained_block(set_times, empty_cache, tmp_path, monkeypatch):
    def list_last_two(*arguments):
        return dict(list(candidates.list_candidates(*arguments).items())[-2:])

    monkeypatch.setattr(tuning, "list_candidates", list_last_two)
    monkeypatch.setattr(verification, "is_deferrable", lambda _: False)
    set_times(*range(100, 0, -1))  # The chain is timed last, so it wins.
    settings = TINY | {"task": "normal_means", "m": 36, "h": 2, "n": 5}
    packs = [Pack([Cell.from_config(settings)], TRITON_DEVICE, None, n) for n in BACKENDS]
    actual, expected = (pack.compute_losses() for pack in packs)
    torch.testing.assert_close(actual, expected)
    choices = {p.name.split("-")[0]: json.loads(p.read_text()) for p in tmp_path.glob("*.json")}
    chained = {name for name, entry in choices.items() if entry["choice"] == candidates.CHAINED}
    assert chained == {"attention_block", "mlp_block"}
    assert choices.keys() >= {"attention", "layer_norm", "linear", "mlp"}
    assert packs[0].backend.faults == set()


def test_each_pack_reports_the_faults_of_its_own_shapes_cached_or_not(set_candidates):
    def fail_by_shape(x, *layer):
        if x.shape[2] == 20:
            raise triton.OutOfResources(2, 1, "shared memory")
        return (round_to_tf32 if x.shape[2] == 21 else reference.linear)(x, *layer)

    set_candidates(faulty=fail_by_shape, correct=reference.linear)
    for _ in range(2):
        assert [len(call_linear(count).faults) for count in (20, 21, 22, 21)] == [0, 1, 0, 1]
        tuning._choices.clear()  # As in a new process.


def test_tuner_rejects_a_kernel_whose_bits_vary(set_candidates, monkeypatch):
    factors = itertools.chain(5 * [1], itertools.repeat(1 + 2**-23))
    monkeypatch.setitem(verification._REPEATS, "cpu", verification._REPEATS["cuda"])
    set_candidates(racy=lambda *arguments: reference.linear(*arguments) * next(factors))
    (fault,) = call_linear().faults
    assert "different bits" in fault


def make_failing_kernel(message, calls):
    def raise_error(*_):
        calls.append(message)
        raise RuntimeError(message)

    return raise_error


def test_kernel_that_faults_the_device_is_skipped_by_the_retry(set_candidates, monkeypatch):
    monkeypatch.setattr(tuning, "_compile_candidates", lambda *_: None)
    calls, message = [], "CUDA error: an illegal memory access was encountered"
    set_candidates(faulty=make_failing_kernel(message, calls), correct=reference.linear)
    with pytest.raises(KernelFaultError, match=r"linear \(faulty\)") as raised:
        call_linear()
    assert classify_error(raised.value) == "interrupted"
    backend = call_linear()
    assert (backend.label, len(backend.faults), len(calls)) == ("triton", 1, 1)


def test_lack_of_memory_at_a_kernels_load_halves_the_pack_and_is_not_cached(set_candidates):
    failing = make_failing_kernel("Triton Error [CUDA]: out of memory", [])
    set_candidates(first=failing, second=reference.linear)
    with pytest.raises(RuntimeError) as raised:
        call_linear()
    assert classify_error(raised.value) == "out of memory"
    set_candidates(first=reference.linear)
    assert call_linear().label == "triton"


@pytest.mark.parametrize(("capability", "has_products"), [((7, 5), False), ((8, 0), True)])
def test_products_need_ampere(monkeypatch, capability, has_products):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    x = SimpleNamespace(device=torch.device("cuda"), shape=(2, 64, 64))
    assert bool(candidates.list_candidates("linear", (x, torch.empty(2, 64, 64)))) == has_products
    assert candidates.list_candidates("layer_norm", (x,))


@pytest.mark.parametrize("updates_early", [False, True])
def test_products_apply_adam_only_to_weights_that_have_no_other_gradient(updates_early):
    torch.manual_seed(0)
    shapes = {"single": (32, 32), "shared": (32, 32), "bias 1": (32,), "bias 2": (32,)}
    layout, config = ParameterLayout(shapes, ALIGNMENT), ops.AdamConfig(is_decoupled=True)
    initial = torch.rand(3, 2, sum(layout.sizes), device=TRITON_DEVICE) / 8
    x, rates = torch.randn(2, 32, 40).to(TRITON_DEVICE), torch.tensor([0.1, 0.2]).to(TRITON_DEVICE)
    mask = (torch.arange(sum(layout.sizes), device=TRITON_DEVICE) >= 32 * 32).float()
    states = {name: initial.clone() for name in BACKENDS}
    for name, state in states.items():
        parameters = [view.detach().requires_grad_() for view in layout.split(state[0]).values()]
        single, shared, *biases = parameters
        gradients, step = Gradients(parameters, layout, updates_early), rates.long()[0]
        with select_training_backend(TRITON_DEVICE, name).activate():
            out = ops.linear(ops.linear(x, single, biases[0]), shared, biases[1])
            gradients.backpropagate(out.mean((1, 2)) + shared.square().sum((1, 2)))
            products = [buffer.deferred for buffer in gradients.buffers[:2]]
            ops.adam_step(state[0], gradients, *state[1:], rates, rates, step, config, mask)
        if name == "triton":
            assert [product.update is not None for product in products] == [True, False]
    torch.testing.assert_close(*states.values())


def test_gradients_sum_every_use_of_a_shared_parameter():
    torch.manual_seed(0)
    layout = ParameterLayout({"weight": (6, 6), "bias": (6,), "unused": (3,)}, ALIGNMENT)
    buffer = layout.concatenate([torch.randn(2, size) for size in layout.sizes]).to(TRITON_DEVICE)
    x, results = torch.randn(2, 6, 70).to(TRITON_DEVICE), []
    for name in BACKENDS:
        weight, bias, unused = (v.detach().requires_grad_() for v in layout.split(buffer).values())
        gradients = Gradients([weight, bias, unused], layout)
        with select_training_backend(TRITON_DEVICE, name).activate():
            out = ops.linear(ops.linear(x, weight, bias), weight, bias)
        gradients.backpropagate(out.mean((1, 2)) + weight.square().sum((1, 2)))
        results.append(gradients.concatenate())
        results.append(torch.cat([sums.sum(1) for sums in gradients.collect_partial_sums()], 1))
    for actual in results[:2]:
        torch.testing.assert_close(actual, results[2])
