import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainables.cell import Cell
from trainables.checks import gpu as gpu_check
from trainables.training.pack import Pack
from trainables.training.state import compute_loss_curve

BASE = {"task": "normal_means", "m": 8, "l": 2, "h": 2}
RUN_SETTINGS = [
    {"k": 2},
    {"k": "inf", "seed": 1, "lr": 3e-3},
    {"k": 9, "seed": 2, "weight_decay": 0.1, "lr_schedule": "triangle", "epochs": 40},
]


def make_runs(**shared):
    return [Cell.from_config(BASE | shared | overrides) for overrides in RUN_SETTINGS]


def train_pack(pack, step_count):
    pack.train_steps(step_count)
    return pack


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_packed_run_matches_single_run(dropout):
    packed = train_pack(Pack(make_runs(dropout=dropout)), 30)
    for row, run in enumerate(make_runs(dropout=dropout)):
        alone = train_pack(Pack([run]), 30)
        torch.testing.assert_close(
            packed.compute_losses()[row], alone.compute_losses()[0], rtol=1e-4, atol=0
        )
        torch.testing.assert_close(packed.weights[row], alone.weights[0], rtol=0, atol=1e-4)
    assert len(set(packed.compute_losses().tolist())) == 3


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_pack_resumes_exactly(dropout):
    uninterrupted = train_pack(Pack(make_runs(dropout=dropout)), 17)
    resumed = Pack(uninterrupted.runs, states=uninterrupted.copy_states(range(3)))
    train_pack(uninterrupted, 13), train_pack(resumed, 13)
    assert torch.equal(uninterrupted.weights, resumed.weights)
    assert torch.equal(uninterrupted.loss_sums, resumed.loss_sums)


def test_pack_draws_no_data_for_another_stage(monkeypatch):
    curriculum = {"points": {"start": 2, "inc": 1, "interval": 3}}
    runs = make_runs(task="linear_regression", d=2, points=20, batch_size=2, curriculum=curriculum)
    pack, drawn_counts, draw_batches = Pack(runs), [], Pack._draw_batches
    spy = lambda *args: drawn_counts.append(args[-1]) or draw_batches(*args)  # noqa: E731
    monkeypatch.setattr(Pack, "_draw_batches", spy)
    train_pack(pack, 7)
    assert pack.chunk_size > 7
    assert drawn_counts == [3, 3, 3]
    resumed = train_pack(Pack(runs, states=pack.copy_states(range(3))), 5)
    assert torch.equal(resumed.weights, train_pack(Pack(runs), 12).weights)


def test_chunk_of_narrow_model_on_large_prompts_is_short():
    settings = {"task": "linear_regression", "model": "linear_attention", "m": 2, "l": 1, "h": 1}
    assert Pack(make_runs(**settings, d=100, points=20)).chunk_size == 1


def test_dropout_keys_differ_by_run_and_step(monkeypatch):
    pack, dropout_keys = Pack(make_runs(dropout=0.1)), []
    forward = type(pack.model).forward
    spy = lambda *args: dropout_keys.extend(args[-1].bits.tolist()) or forward(*args)  # noqa: E731
    monkeypatch.setattr(type(pack.model), "forward", spy)
    train_pack(pack, 4)
    assert len(set(dropout_keys)) == 12


def test_retain_runs_does_not_affect_remaining_runs():
    full, reduced = train_pack(Pack(make_runs()), 20), train_pack(Pack(make_runs()), 10)
    reduced.retain_runs([0, 2])
    torch.testing.assert_close(train_pack(reduced, 10).weights, full.weights[[0, 2]])


def test_triangle_schedule_peaks_at_midpoint_and_decays_to_zero():
    constant, _, triangle = Pack(make_runs()).learning_rates.compute(torch.arange(40)).T / 1e-3
    torch.testing.assert_close(constant, torch.ones(40))
    torch.testing.assert_close(triangle[:20], torch.linspace(0.025, 0.975, 20))
    torch.testing.assert_close(triangle, triangle.flip(0))


def test_loss_curve_contains_window_means():
    pack, losses = Pack(make_runs()[:1]), []
    for _ in range(130):
        losses.append(pack.compute_losses().item())
        pack.train_steps(1)
    steps, means = compute_loss_curve(pack.loss_sums[0], pack.step)
    assert steps.tolist() == [100, 130]
    assert means.tolist() == pytest.approx([sum(losses[:100]) / 100, sum(losses[100:]) / 30], 1e-5)


class ForbidHostTensors(TorchDispatchMode):
    """Fails on any CPU tensor. The `meta` device already raises on a host sync."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for value in tree_leaves((args, kwargs, result)):
            assert not (isinstance(value, torch.Tensor) and value.is_cpu), operation
        return result


@pytest.mark.parametrize("name", [name for name in gpu_check.CASES if "bf16" not in name])
def test_step_uses_no_host_tensor_or_sync(name):
    settings = gpu_check.CASES[name]  # The `meta` device has no autocast.
    pack = Pack([Cell.from_config(settings | overrides) for overrides in RUN_SETTINGS], "meta")
    with ForbidHostTensors():
        train_pack(pack, 2)
    assert pack.step == 2
    assert pack.weights.is_meta


@pytest.mark.parametrize("violation", [lambda x: x + torch.ones(()), lambda x: x * x.sum().item()])
def test_forbid_host_tensors_detects_host_tensor_and_sync(violation, monkeypatch):
    pack = Pack(make_runs(), "meta")
    monkeypatch.setattr(type(pack.task), "read", lambda _, outputs: violation(outputs.mT))
    with ForbidHostTensors(), pytest.raises((AssertionError, RuntimeError)):
        pack.train_steps(1)
