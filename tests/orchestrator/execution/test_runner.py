"""The runner's GPU mode: delayed divergence checks, batched evaluation and a writer thread."""

import threading

import pandas as pd
import pytest
import torch

from orchestrator.errors import StoreError
from orchestrator.evaluation import rows
from orchestrator.execution import runner
from tests.support.tables import assert_same_run
from trainables.cell import Cell
from trainables.evaluation import ModelBatch, TestSet
from trainables.trained_model import TrainedModel
from trainables.training.pack import Pack

GRID = """
cells: {task: normal_means, n: 8, k: [2, 4], m: 4, l: 1, h: 1, lr: [1e-2, 1e30], epochs: [250, 430]}
variants: [{}, {early_stopping: {every: 120, patience: 1, samples: 16}, lr: 0.3}]
evaluate: {samples: 16}
"""
ONE_RUN = "cells: {task: normal_means, n: 8, k: 2, m: 4, l: 1, h: 1, epochs: [10, 20, 300]}"


@pytest.fixture
def make_asynchronous(monkeypatch):
    return lambda: monkeypatch.setattr(runner, "ASYNCHRONOUS_DEVICES", ("cpu",))


def read_failures(store):
    return pd.read_parquet(store / "failures").sort_values("cell_id", ignore_index=True)


@pytest.mark.parametrize("checkpoint_seconds", [30, 0])
def test_asynchronous_runner_stores_the_same_rows(
    sweep, tmp_path, monkeypatch, make_asynchronous, checkpoint_seconds
):
    grid = GRID if checkpoint_seconds else GRID.replace(", 1e30", "")
    sweep(grid, store="expected")
    make_asynchronous()
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", checkpoint_seconds)
    sweep(grid)
    assert_same_run(tmp_path / "store", tmp_path / "expected")
    failures = read_failures(tmp_path / "store")
    assert failures.step.tolist() == (4 * [100] if checkpoint_seconds else [])
    pd.testing.assert_frame_equal(failures, read_failures(tmp_path / "expected"))


def test_training_continues_while_a_snapshot_is_written(sweep, monkeypatch, make_asynchronous):
    make_asynchronous()
    save_snapshot, train_chunk = runner.save_snapshot, Pack.train_chunk
    has_trained, overlaps = threading.Event(), []

    def save_after_training(*arguments):
        overlaps.append(has_trained.wait(timeout=30))
        save_snapshot(*arguments)

    def train_and_signal(pack, max_steps):
        if pack.step == 200:
            has_trained.set()
        return train_chunk(pack, max_steps)

    monkeypatch.setattr(runner, "save_snapshot", save_after_training)
    monkeypatch.setattr(Pack, "train_chunk", train_and_signal)
    sweep(ONE_RUN)
    assert overlaps == 3 * [True]


def raise_for_epochs_20(monkeypatch, error):
    evaluate_cell = rows.evaluate_cell

    def evaluate_or_raise(request, *arguments):
        if request.cell.epochs == 20:
            raise error
        return evaluate_cell(request, *arguments)

    monkeypatch.setattr(rows, "evaluate_cell", evaluate_or_raise)


def test_writer_error_fails_only_the_cells_that_are_not_stored(
    sweep, tmp_path, monkeypatch, make_asynchronous
):
    make_asynchronous()
    raise_for_epochs_20(monkeypatch, ZeroDivisionError("in the writer"))
    sweep(ONE_RUN)
    failures = read_failures(tmp_path / "store")
    assert [cell_id.split("-")[1] for cell_id in failures.cell_id] == ["20", "300"]
    assert failures.cause.str.contains("in the writer").all()
    assert pd.read_parquet(tmp_path / "store/metrics").epochs.unique().tolist() == [10]


def test_writer_store_error_ends_the_sweep_and_fails_no_cell(
    sweep, tmp_path, monkeypatch, make_asynchronous
):
    make_asynchronous()
    raise_for_epochs_20(monkeypatch, StoreError("disk full"))
    with pytest.raises(StoreError, match="disk full"):
        sweep(ONE_RUN)
    assert read_failures(tmp_path / "store").empty


@pytest.mark.parametrize("distribution", ["train", "skewed", "scale_query=2"])
def test_batched_evaluation_matches_unbatched(distribution):
    shape = {"task": "linear_regression", "d": 3, "m": 8, "l": 1, "h": 2}
    cells = [Cell.from_config(shape | {"k": k, "seed": k}) for k in (2, 3, 4)]
    weights = [Pack([cell]).copy_snapshot(0).weights for cell in cells]
    tests = [TestSet(cell.problem, distribution, 500, (0, 2, 6)) for cell in cells]
    outputs = ModelBatch(cells, weights, "cpu").predict(tests).wait()
    models = map(TrainedModel, cells, weights)
    for cell, model, test, predictions, targets in zip(cells, models, tests, *outputs, strict=True):
        prompts = cell.problem.test_prompts(distribution, range(500))
        expected = cell.task.predict(model, prompts, test.lengths)
        torch.testing.assert_close(predictions, expected)
        torch.testing.assert_close(targets, test.compute_targets())
