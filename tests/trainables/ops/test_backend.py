"""Which backend runs, and how the store records it."""

import shutil

import pytest
import torch

import orchestrator
from orchestrator.errors import UsageError
from tests.support.grids import SMALL_GRID
from tests.support.tables import ROUNDING_TOLERANCE, assert_same_metrics
from trainables.cell import Cell
from trainables.training.pack import Pack


@pytest.mark.parametrize(
    ("settings", "override", "expected"),
    [
        ({}, "", "numba"),
        ({}, " Reference", "reference"),
        ({"dropout": 0.1}, "auto", "numba"),
        ({"precision": "bf16"}, "numba", "numba+reference"),
    ],
)
def test_label_names_every_backend_that_ran(monkeypatch, settings, override, expected):
    monkeypatch.setenv("ICLSWEEP_BACKEND", override)
    pack = Pack([Cell.from_config({"task": "normal_means", "m": 4, "l": 1} | settings)])
    pack.train_steps(1)
    assert pack.copy_snapshot(0).backend == expected


def test_backend_is_recorded_outside_the_id_and_survives_rescoring(sweep, tmp_path, monkeypatch):
    sweep(store="default")
    monkeypatch.setenv("ICLSWEEP_BACKEND", "reference")
    sweep()
    assert_same_metrics(tmp_path / "store", tmp_path / "default", **ROUNDING_TOLERANCE)
    monkeypatch.delenv("ICLSWEEP_BACKEND")
    shutil.rmtree(tmp_path / "store/cells")
    assert sweep().steps == 0
    assert orchestrator.load(tmp_path / "store", "cells").backend.tolist() == 2 * ["reference"]
    assert orchestrator.load(tmp_path / "default", "cells").backend.tolist() == 2 * ["numba"]


def test_triton_override_is_refused_on_a_cpu(sweep, monkeypatch):
    monkeypatch.setenv("ICLSWEEP_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UsageError, match="ICLSWEEP_BACKEND=triton needs a CUDA device"):
        sweep()


def test_unknown_override_exits_with_the_choices(shell, write_grid):
    refusal = shell("iclsweep", "run", write_grid(SMALL_GRID), status=2, ICLSWEEP_BACKEND="cuda")
    assert "ICLSWEEP_BACKEND=cuda is not a backend; use auto, reference" in refusal.stderr
    assert not (shell.directory / "results").exists()


def test_chunks_give_the_draws_and_rates_of_single_steps():
    ramps = {"dims": {"interval": 13}, "points": {"interval": 13}}
    shape = {
        "task": "decision_tree",
        "d": 7,
        "m": 8,
        "l": 1,
        "h": 2,
        "batch_size": 3,
        "dropout": 0.1,
    }
    settings = shape | {"curriculum": ramps, "lr": 1e-2, "lr_schedule": "triangle", "epochs": 120}
    single, chunked = (Pack([Cell.from_config(settings | {"k": k}) for k in (2, 5)]) for _ in "ab")
    single.chunk_size, chunked.chunk_size = 1, 10
    single.train_steps(113)
    counts = [chunked.train_chunk(limit) for limit in (4, 99, 99, 99, 99, 99)]
    chunked.train_steps(113 - chunked.step)
    assert counts == [4, 6, 3, 7, 6, 4]
    assert torch.equal(chunked.weights, single.weights)
    assert torch.equal(chunked.loss_sums, single.loss_sums)
