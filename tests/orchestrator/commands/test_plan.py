import time

import pytest

from orchestrator.commands.plan import estimate_sweep, format_estimate
from orchestrator.grid.expansion import read_grid
from orchestrator.planning import calibration, duration
from orchestrator.planning.packing import Hardware, build_schedule
from orchestrator.planning.plan import make_plan
from orchestrator.store.layout import locate_store
from tests.support.grids import SMALL_GRID
from trainables.estimators.tree import Tree

REGRESSION = "cells: {task: linear_regression, d: 4, k: [2, 4], m: 32, l: 2, h: 2, epochs: [2, 3]}"


@pytest.mark.parametrize(
    "text", [SMALL_GRID.replace("m: 4", "m: [4, 32], seed: [0, 1]"), REGRESSION]
)
def test_disk_estimate_is_tight_upper_bound(sweep, write_grid, tmp_path, text):
    store = locate_store(tmp_path / "store")
    estimate = estimate_sweep(read_grid(write_grid(text)), store, None, None)
    sweep(text)
    paths = [*(tmp_path / "store").rglob("*.safetensors"), *(tmp_path / "store").rglob("*.parquet")]
    assert 0.5 < sum(path.stat().st_size for path in paths) / estimate["disk_bytes"] < 1


@pytest.fixture
def estimate(tmp_path, monkeypatch):
    """Return a function that plans a grid on one core, with an initially empty cache."""
    monkeypatch.setattr(calibration, "user_cache_path", lambda _: tmp_path / "cache")

    def estimate_grid(cells, gpus=0, cpus=1, **sections):
        grid = read_grid(
            {"cells": {"task": "normal_means", "k": [2, 4], "m": 4, "l": 1, "h": 1} | cells}
            | sections
        )
        return estimate_sweep(grid, locate_store(tmp_path / "store"), cpus, gpus)

    return estimate_grid


def test_first_estimate_times_the_costliest_shapes_once(estimate, monkeypatch):
    widths = []
    monkeypatch.setattr(
        duration, "measure_step_ratio", lambda cells: widths.append(cells[0].model.m) or 3.0
    )
    cells = {"m": [4, 64, 96, 112, 128], "epochs": 10**6}
    first = estimate(cells)
    assert estimate(cells) == first
    assert widths == [128, 112, 96]
    assert estimate(cells, gpus=1)["seconds"] is None
    assert "No time estimate" in format_estimate(estimate(cells, gpus=1))


def test_estimate_prefers_the_throughput_that_a_sweep_has_recorded(estimate, write_grid, tmp_path):
    assert estimate({"epochs": 10**6})["seconds"] > 10
    grid = read_grid(write_grid(), ["epochs=1e6"])
    segments = make_plan(grid.requests, locate_store(tmp_path / "store")).segments
    (pack,) = build_schedule(segments, grid.resources, Hardware(1)).packs
    calibration.record_throughput(pack, fraction=0.01, seconds=1000)
    assert estimate({"epochs": 10**6})["seconds"] == pytest.approx(100_000, rel=0.1)
    assert 50_000 < estimate({"epochs": 10**6}, cpus=2)["seconds"] < 100_000


def test_estimate_counts_each_fit_of_a_slow_baseline(estimate, monkeypatch):
    """Each fit advances a mock clock by a second."""
    fits, thread_time = [], time.thread_time
    monkeypatch.setattr(time, "thread_time", lambda: thread_time() + len(fits))
    monkeypatch.setattr(Tree, "fit_and_predict", lambda *_: fits.append(1) or 0.0)
    cells = {"task": "decision_tree", "k": "inf", "seed": [*range(7)], "epochs": 1}
    evaluate = {
        "baselines": ["tree"],
        "samples": 300,
        "n_examples": [5, 10],
        "distributions": ["prior"],
    }
    result = estimate(cells, cpus=4, evaluate=evaluate)
    assert result["slow_baselines"]
    assert result["seconds"] == pytest.approx(7 * 300 * 2 / 4, rel=0.15)
    assert len(fits) < 20


def test_estimate_follows_the_curriculum_and_bounds_early_stopping(estimate, monkeypatch):
    monkeypatch.setattr(duration, "measure_step_ratio", lambda _: 1.0)
    cells = {"task": "linear_regression", "m": 64, "k": "inf", "epochs": 20_000}
    assert estimate(cells)["seconds"] < 0.7 * estimate(cells | {"curriculum": "none"})["seconds"]
    assert "time, up to" in format_estimate(estimate(cells | {"early_stopping": True}))
