"""Compares captured steps with eager steps."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.devices import force_kernel_threads
from trainables.cell import Cell
from trainables.checks import gpu as gpu_check
from trainables.ops import trace
from trainables.ops.cpu import program
from trainables.training.pack import Pack
from trainables.training.step_capture import CapturedStep

CASES = {
    name: settings
    for name, settings in gpu_check.CASES.items()
    if "precision" not in settings and settings.get("m", 16) <= 64
}
REDUNDANT_CASES = {
    "AdamW, clipping, warmup",
    "SGD beside Adam",
    "no positions, MLP ratio 0.7",
    "MLP",
    "Markov chains",
    "bursty classification",
}
"""These use no threaded kernel that the other cases do not."""
RUN_SETTINGS = [{"k": 2}, {"seed": 1, "lr": 3e-3, "lr_schedule": "triangle", "epochs": 40}]


def train_pack(settings, step_count, **attributes):
    pack = Pack([Cell.from_config(settings | overrides) for overrides in RUN_SETTINGS])
    vars(pack.captured_step).update(attributes)
    pack.train_steps(step_count)
    return pack


@pytest.mark.parametrize(
    ("name", "thread_count"),
    [(name, 1) for name in CASES] + [(name, 2) for name in CASES if name not in REDUNDANT_CASES],
)
def test_cpu_replay_equals_eager_bitwise(name, thread_count):
    with force_kernel_threads(thread_count):
        replayed, eager = train_pack(CASES[name], 26), train_pack(CASES[name], 26, capture=None)
    assert replayed.captured_step.replay is not None
    assert torch.equal(replayed.weights, eager.weights)
    assert torch.equal(replayed.loss_sums, eager.loss_sums)


def test_cpu_replay_is_one_native_call(monkeypatch):
    """That keeps a run's activations in cache from its forward pass to its update."""
    pack, launches = train_pack({"task": "normal_means", "m": 4}, 10), []
    monkeypatch.setattr(program, "_execute_jobs", lambda *arguments: launches.append(arguments))
    pack.captured_step.replay()
    assert len(launches) == 1


def test_reference_backend_replays_under_fx_trace(monkeypatch):
    """Like a CUDA graph, the trace freezes Python values. Each curriculum stage is traced again."""
    monkeypatch.setenv("ICLSWEEP_BACKEND", "reference")
    settings, traces = CASES["linear, curriculum"], []

    def trace_with_fx(step):
        traces.append(make_fx(lambda: step())().requires_grad_(False))
        return torch.no_grad()(traces[-1])

    replayed, eager = (train_pack(settings, 26, capture=c) for c in (trace_with_fx, None))
    assert len(traces) == 2
    assert replayed.captured_step.replay is not None
    torch.testing.assert_close(replayed.loss_sums, eager.loss_sums)


@pytest.mark.parametrize(
    ("untraceable", "reason"),
    [
        (lambda state: torch.from_numpy(state.numpy() * 2), "different results"),
        (lambda state: 2 * state.sum().item(), "returns a Python value"),
    ],
)
def test_invalid_capture_warns_and_falls_back_to_eager(untraceable, reason, caplog):
    state = torch.ones(1)
    captured = CapturedStep(trace.trace_step, [state], 8)
    for _ in range(12):
        captured.run(lambda: state.add_(untraceable(state)))
    assert state == 3**12
    assert caplog.text.count(reason) == 1


def test_lack_of_memory_in_a_capture_is_raised_so_that_the_pack_is_halved():
    def capture(step):
        try:
            raise torch.OutOfMemoryError
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    state = torch.ones(1)
    with pytest.raises(RuntimeError, match="previous error"):
        CapturedStep(capture, [state], 0).run(lambda: state.add_(1))
    assert state == 1


def test_pack_is_captured_despite_diverged_run():
    pack = train_pack({"task": "normal_means", "m": 4, "l": 1, "lr": 1e30}, 12)
    assert pack.request_status().read_diverged() == [True, False]
    assert pack.captured_step.replay is not None
