"""Optimizers, clipping and schedules against `torch.optim` and transformers' schedulers."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch.optim import SGD, Adam, AdamW, RMSprop

from tests.support.devices import TRITON_DEVICE
from tests.support.environments import ROOT
from trainables.cell import Cell
from trainables.ops.backend import select_training_backend
from trainables.ops.parameters import ALIGNMENT, Gradients, ParameterLayout
from trainables.optimizers.base import Optimizer
from trainables.settings import SettingError, compute_digest
from trainables.training.learning_rates import LearningRates
from trainables.training.pack import Pack
from trainables.training.pack_optimizer import PackOptimizer, apply_fixed_updates
from trainables.training.state import TrainState
from trainables.training_settings import Training


class RmsProp(Optimizer):
    state_keys = ("step",)  # A checkpoint has an entry of this name too.
    alpha: float = 0.99

    def update_weights(self, update):
        grads = update.gradients + update.weight_decay * update.weights
        squares = update.state["step"].lerp_(grads.square(), 1 - self.alpha)
        update.weights.sub_(update.lr * grads / (squares.sqrt() + 1e-8))


class NumpySignDescent(Optimizer):
    """It computes outside torch, and changes only long after a step has been captured."""

    def update_weights(self, update):
        grads, scale = update.gradients.numpy(), 1 if update.step < 15 else 0.5
        update.weights.numpy()[:] -= scale * update.lr.numpy() * grads / (abs(grads) + 1e-3)


RMS_PROP = f"{__name__}:RmsProp"
SHAPES = {"read_in.weight": (5, 3), "0.qkv.weight": (70, 17), "0.qkv.bias": (7,)}
CASES = [
    ({"optimizer": "adam"}, Adam, {}),
    (
        {"optimizer": {"name": "adam", "beta1": 0, "eps": 0.1}},
        Adam,
        {"betas": (0.0, 0.999), "eps": 0.1},
    ),
    ({"optimizer": {"name": "adam", "decay": "matrices"}, "max_grad_norm": 35}, Adam, {}),
    ({"optimizer": "adamw"}, AdamW, {}),
    (
        {"optimizer": {"name": "adamw", "beta2": 0.95, "decay": "matrices"}},
        AdamW,
        {"betas": (0.9, 0.95)},
    ),
    ({"optimizer": {"name": "adamw", "decay": "block_matrices"}}, AdamW, {}),
    ({"optimizer": "sgd", "max_grad_norm": 0.5}, SGD, {}),
    ({"optimizer": {"name": "sgd", "momentum": 0.9}}, SGD, {"momentum": 0.9}),
    ({"optimizer": {"name": RMS_PROP, "alpha": 0.9}}, RMSprop, {"alpha": 0.9}),
]
DECAYED = {"all": (1, 1, 1), "matrices": (1, 1, 0), "block_matrices": (0, 1, 0)}
BASE = {"task": "normal_means", "n": 8, "m": 8, "l": 1, "h": 2, "batch_size": 8, "k": 4}


@pytest.mark.parametrize("backend_name", ["reference", "numba", "triton"])
@pytest.mark.parametrize("rows", [[4], [6], [8], [*range(len(CASES)), 0]])
def test_updates_match_torch_optim(backend_name, rows):
    if backend_name == "triton":
        pytest.importorskip("triton")
    device = torch.device(TRITON_DEVICE if backend_name == "triton" else "cpu")
    torch.manual_seed(0)
    layout = ParameterLayout(SHAPES, ALIGNMENT if backend_name == "triton" else 1)
    draw = lambda: [torch.randn(len(rows), *s, device=device) for s in SHAPES.values()]  # noqa: E731
    weights, runs, peers = layout.concatenate(draw()), [], []
    for row, (settings, peer_type, options) in enumerate(CASES[row] for row in rows):
        run = Training(epochs=1, lr=0.01 * (row + 1), weight_decay=1 / (row + 2), **settings)
        values = [value.clone() for value in layout.split(weights[row]).values()]
        flags = DECAYED[getattr(run.optimizer, "decay", "all")]
        groups = [
            {"params": [value], "weight_decay": flag * run.weight_decay}
            for value, flag in zip(values, flags, strict=True)
        ]
        runs.append(run), peers.append((values, peer_type(groups, lr=run.lr, **options)))
    optimizer = PackOptimizer(runs, layout, device)
    gradients = Gradients(list(layout.split(weights).values()), layout)
    lr = torch.tensor([run.lr for run in runs], device=device)
    for step in torch.arange(4, device=device):
        gradients.autograd_results = grads = draw()
        for buffer in gradients.buffers:
            buffer.is_written = False
        for row, (values, peer) in enumerate(peers):
            for value, grad in zip(values, grads, strict=True):
                value.grad = grad[row].clone()
            torch.nn.utils.clip_grad_norm_(values, runs[row].max_grad_norm or 1e30)
            peer.step()
        with select_training_backend(device.type, backend_name).activate():
            optimizer.update_weights(weights, gradients, lr, step)
    expected = [torch.stack(values) for values in zip(*(v for v, _ in peers), strict=True)]
    torch.testing.assert_close(weights, layout.concatenate(expected), atol=2e-5, rtol=1e-5)


def train_pack(runs, step_count, states=None):
    pack = Pack(runs, states=states)
    pack.train_steps(step_count)
    return pack


def test_run_has_same_bits_alone_in_mixed_pack_and_after_resume():
    schedule = {"weight_decay": 0.1, "epochs": 30, "lr_schedule": "cosine", "warmup_steps": 5}
    runs = [Cell.from_config(BASE)]
    runs += [Cell.from_config(BASE | schedule | settings) for settings, _, _ in CASES]
    pack = train_pack(runs, 12)
    assert pack.captured_step.replay is not None
    stored = [state.to_state_dict() for state in pack.copy_states(range(len(runs)))]
    assert stored[0].keys() == {"step", "weights", "loss_sums", "means", "squares"}
    pack.retain_runs(rows := [0, 3, 5, 7, 8, 9])
    pack.train_steps(3)
    for weights, row in zip(pack.weights, rows, strict=True):
        assert torch.equal(weights, train_pack([runs[row]], 15).weights[0])
        resumed = train_pack([runs[row]], 3, [TrainState.from_state_dict(stored[row])])
        assert torch.equal(weights, resumed.weights[0])


def test_example_in_training_page_trains(tmp_path, monkeypatch):
    page = (ROOT / "docs/reference/training.md").read_text()
    (tmp_path / "lion.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    cell = Cell.from_config(BASE | {"lr": 3e-3, "optimizer": {"name": "lion:Lion", "beta2": 0.98}})
    assert train_pack([cell], 100).compute_losses() < 0.8 * Pack([cell]).compute_losses()


def test_replay_calls_plug_in_optimizer():
    runs = [Cell.from_config(BASE | {"optimizer": f"{__name__}:NumpySignDescent"})]
    replayed, eager = train_pack(runs, 20), Pack(runs)
    eager.captured_step.capture = None
    eager.train_steps(20)
    assert replayed.captured_step.replay is not None
    assert torch.equal(replayed.weights, eager.weights)


def test_schedules_match_transformers_in_one_pack():
    peers = {
        ("constant", 0): ("constant", 0),
        ("constant", 7): ("constant_with_warmup", 0),
        ("cosine", 0): ("cosine", 0),
        ("cosine", 9): ("cosine", 0),
        ("inverse_sqrt", 11): ("inverse_sqrt", 0),
        ("triangle", 10): ("linear", 0.5 / 40),  # It is evaluated at the middle of each step.
    }
    runs = [Training(epochs=50, lr=1, lr_schedule=s, warmup_steps=w) for s, w in peers]
    rates = LearningRates(runs, torch.device("cpu")).compute(torch.arange(50))
    for run, actual, (name, tolerance) in zip(runs, rates.T, peers.values(), strict=True):
        optimizer = SGD([torch.zeros(1)], lr=1)
        (factor,) = transformers.get_scheduler(name, optimizer, run.warmup_steps, 50).lr_lambdas
        assert actual.tolist() == pytest.approx([*map(factor, range(50))], abs=tolerance + 1e-6)


@pytest.mark.parametrize("schedule", ["triangle", "cosine"])
def test_schedule_steps_makes_epochs_snapshots_of_one_run(schedule):
    whole = Cell.from_config(BASE | {"lr_schedule": schedule, "epochs": 40})
    early, last = (whole.with_settings(schedule_steps=40, epochs=epochs) for epochs in (6, 40))
    assert last.id == whole.id
    assert early.run_id == whole.run_id != whole.with_settings(epochs=6).run_id
    assert torch.equal(*train_pack([whole, early], 6).weights)


@pytest.mark.parametrize("key", ["pool_seed", "init_seed", "data_seed"])
def test_each_seed_changes_only_its_own_draws(key):
    base = Cell.from_config(BASE | {"seed": 3})
    changed = base.with_settings(**{key: 4})
    assert base.with_settings(**{key: 3}).id == base.id != changed.id
    pack = Pack([base, changed])
    (batch,) = pack._draw_batches(pack.task, pack.step_tensor, 1)
    assert torch.equal(*pack.weights) == (key != "init_seed")
    assert torch.equal(*batch.keys) == (key != "data_seed")
    pools = [next(cell.problem.pool(4)) for cell in pack.runs]
    assert torch.equal(*pools) == (key != "pool_seed")
    for labels, pool in zip(batch.labels, pools, strict=True):
        assert torch.cdist(labels.flatten(1), pool).min(1).values.max() < 1e-2
    tests = (cell.problem.test_prompts("prior", range(2)).tokens for cell in pack.runs)
    assert torch.equal(*tests)


def test_plug_in_version_survives_config_and_enters_run_id():
    cell = Cell.from_config(BASE | {"optimizer": {"name": RMS_PROP, "alpha": 0.5}})
    edited = cell.with_settings(optimizer=cell.training.optimizer.with_version("1.2").spec)
    assert edited.config["optimizer"] == {"name": RMS_PROP, "alpha": 0.5, "version": "1.2"}
    assert Cell.from_config(edited.config).run_id == edited.run_id != cell.run_id


def test_default_values_keep_the_run_id():
    defaults = {"optimizer": {"name": "Adam", "beta2": 0.999}, "schedule_steps": 5, "mlp_ratio": 4}
    assert Cell.from_config(BASE | defaults).id == Cell.from_config(BASE).id


def test_fixed_updates_depend_on_optimizer_and_not_on_other_rows():
    both = apply_fixed_updates(RmsProp())
    torch.testing.assert_close(both[1:], apply_fixed_updates(RmsProp(), [1]))
    assert not torch.allclose(both, apply_fixed_updates(RmsProp(alpha=0.98)))


@pytest.mark.parametrize(
    ("settings", "path", "cause"),
    [
        ({"optimizer": "adamv"}, ("optimizer",), "did you mean"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, ("optimizer", "momentum"), "beta1"),
        ({"optimizer": {"name": "adamw", "beta2": 1}}, ("optimizer", "beta2"), "less than 1"),
        ({"max_grad_norm": 0}, ("max_grad_norm",), "greater than 0"),
        ({"lr_schedule": "cosine", "schedule_steps": 9}, ("schedule_steps",), "at least 10"),
        ({"lr_schedule": "triangle", "warmup_steps": 11}, ("warmup_steps",), "epochs = 10"),
    ],
)
def test_invalid_setting_reports_its_path(settings, path, cause):
    with pytest.raises(SettingError, match=cause) as raised:
        Cell.from_config(BASE | {"epochs": 10} | settings)
    assert raised.value.path == path


def test_early_stopping_on_fixed_prompts_does_not_reuse_released_id():
    cell = Cell.from_config(BASE | {"prompts": 10, "early_stopping": True})
    digests = [cell.task.identity_digest, cell.model.identity_digest]
    assert cell.run_id != compute_digest([*digests, json.loads(cell.training.run_identity_json)])
    assert cell.identity["held_out"]


def test_training_settings_are_parsed_without_torch():
    code = "import sys, trainables.training_settings as t; t.Training(epochs=1, optimizer='adamw')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
