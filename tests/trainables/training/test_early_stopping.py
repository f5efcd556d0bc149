import pytest
import torch

import orchestrator
from orchestrator.execution import runner
from tests.support.tables import assert_same_run, read_metrics
from trainables.cell import Cell
from trainables.evaluation import TestSet
from trainables.trained_model import TrainedModel
from trainables.training.early_stopping import EarlyStopper
from trainables.training.pack import Pack
from trainables.training.state import Snapshot

# With lr=0.3 the risk soon stops improving. With lr=1e-4 it improves until the last step.
GRID = """
cells: {task: normal_means, k: 2, n: 8, m: 4, l: 1, h: 1, lr: [1e-4, 0.3], epochs: [25, 200],
        early_stopping: {every: 10, patience: 3, samples: 32}}
evaluate: {samples: 16}
"""


def train_with_reference_stopping(cell):
    """Return the step of the best weights, the stopping step, and the best weights."""
    pack, history, test_set = Pack([cell]), [], TestSet(cell.problem, "validation", 32, (1,))
    while True:
        if pack.step % 10 == 0 or pack.step == cell.epochs:
            weights = pack.copy_snapshot(0).weights
            prompts = cell.problem.test_prompts("validation", range(32))
            predictions = cell.task.read(TrainedModel(cell, weights)(prompts.tokens))
            risk = test_set.compute_losses(predictions, prompts.targets).mean().item()
            history.append((risk, pack.step, weights))
            _, best_step, best = min(history, key=lambda entry: entry[:2])
            if pack.step == cell.epochs or pack.step - best_step >= 30:
                return best_step, pack.step, best
        pack.train_steps(1)


def test_early_stopping_stores_best_weights_and_steps_trained(sweep, tmp_path, monkeypatch):
    pack_sizes, train_chunk = [], Pack.train_chunk
    with monkeypatch.context() as patch:

        def spy(pack, max_steps):
            step_count = train_chunk(pack, max_steps)
            pack_sizes.extend([len(pack.runs)] * step_count)
            return step_count

        patch.setattr(Pack, "train_chunk", spy)
        sweep(GRID)
    cells = orchestrator.load(tmp_path / "store", "cells")
    for row in cells.itertuples():
        model = orchestrator.load_model(tmp_path / "store", row.cell_id)
        best_step, steps_trained, weights = train_with_reference_stopping(model.cell)
        assert (row.weights_step, row.steps_trained) == (best_step, steps_trained)
        torch.testing.assert_close(dict(model.weights), weights)
    metrics = read_metrics(tmp_path / "store")
    steps_trained = metrics.query("epochs == 200").groupby("lr").steps_trained.max()
    assert steps_trained[0.3] < steps_trained[1e-4] == 200
    assert pack_sizes == [2] * steps_trained[0.3] + [1] * (200 - steps_trained[0.3])


def test_stopped_run_is_not_extended_by_more_epochs(sweep, tmp_path):
    sweep(GRID)
    assert sweep(GRID, "epochs=[25, 200, 230]").steps == 30
    sweep(GRID, "epochs=[25, 200, 230]", store="fresh")
    assert_same_run(tmp_path / "store", tmp_path / "fresh")


@pytest.mark.parametrize("stop_after", [9, 27, 45, 120])
def test_resumed_run_stops_at_same_step(sweep, tmp_path, monkeypatch, stop_after):
    sweep(GRID, "lr=0.3", store="fresh")
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0.0)
    sweep(GRID, "lr=0.3", stop_after=stop_after)
    sweep(GRID, "lr=0.3")
    assert_same_run(tmp_path / "store", tmp_path / "fresh")


def test_validation_prompts_use_pool_and_differ_from_test_prompts():
    problem = Cell.from_config({"task": "normal_means", "k": 3}).problem
    test_set, validation = (problem.test_prompts(d, range(100)) for d in ("train", "validation"))
    assert torch.equal(test_set.functions.unique(dim=0), validation.functions.unique(dim=0))
    assert len(torch.cat([test_set.tokens, validation.tokens]).unique(dim=0)) == 200


def test_early_stopper_counts_patience_from_curriculum_end():
    cell = Cell.from_config({"task": "linear_regression", "early_stopping": True})
    stopper = EarlyStopper(cell, {})
    stopper.best = Snapshot({}, 1000, 1000)
    assert [stopper.has_stopped(step) for step in (11_000, 39_000, 40_000)] == [False, False, True]
    assert cell.run_id != cell.with_settings(early_stopping=False).run_id
