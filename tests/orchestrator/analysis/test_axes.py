"""Tests several axes, t*, batch crossings and log lines on fake models with known behaviour."""

import math

import pytest

import orchestrator
from orchestrator.analysis.summary import format_complete_transitions
from orchestrator.analysis.tables import analyze_store
from orchestrator.commands.console import print_results
from orchestrator.store.layout import open_store
from tests.support.fake_models import compute_memorization_weight, patch_mixture_model

GRID = """
cells: {task: normal_means, n: 16, k: [2, 4, 8, 16, 32], m: 4, l: 1, h: 1, epochs: [1, 4, 16, 64],
        seed: [0, 1]}
evaluate: {samples: 64, baselines: [memorization, shrinkage]}
"""


def compute_growing_weight(config):
    return compute_memorization_weight(3 * config["epochs"] ** 0.5, config["k"])


def test_analyze_on_another_axis_retains_results_along_k(sweep, tmp_path, monkeypatch, capsys):
    patch_mixture_model(monkeypatch, compute_growing_weight)
    sweep(GRID)
    store = tmp_path / "store"
    along_k, fits = (orchestrator.load(store, name) for name in ("transitions", "scaling"))
    analyze_store(open_store(store), {"axis": "epochs"})
    along_epochs = orchestrator.load(store, "transitions", axis="epochs")
    assert not along_epochs.empty
    assert orchestrator.load(store, "transitions", axis="k").equals(along_k)
    assert orchestrator.load(store, "scaling").equals(fits)

    sweep(GRID, "transitions.axis=[k, epochs]")
    assert orchestrator.load(store, "transitions", axis="k").equals(along_k)
    assert orchestrator.load(store, "transitions", axis="epochs").equals(along_epochs)
    print_results(open_store(store))
    assert {"k*", "epochs*", "t*", "above_grid:"} <= set(capsys.readouterr().out.split())


def test_transient_model_has_two_crossings_and_nearest_step(sweep, tmp_path, monkeypatch):
    def get_weight(config):  # The distance to shrinkage is w^2, a parabola in log(epochs).
        return min(1, 0.02 + 0.1 * math.log2(config["epochs"] / 10) ** 2) ** 0.5

    patch_mixture_model(monkeypatch, get_weight)
    sweep(GRID, "k=4", "epochs=[1, 2, 4, 8, 16, 32, 64]", "transitions.axis=epochs")
    row = orchestrator.load(tmp_path / "store", "transitions", method="crossover").iloc[0]
    assert row.status == "non_monotone"
    assert row.crossings == pytest.approx([10 * 2 ** (s * 2.3**0.5) for s in (-1, 1)], rel=0.02)
    (nearest,) = orchestrator.load(tmp_path / "store", "nearest_steps").itertuples()
    assert (nearest.status, nearest.estimator, nearest.seeds) == ("ok", "shrinkage", 2)
    assert nearest.low < nearest.point == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize(("exponent", "status"), [(-0.5, "above_grid"), (0.5, "below_grid")])
def test_nearest_step_is_censored_at_either_end(sweep, tmp_path, monkeypatch, exponent, status):
    patch_mixture_model(monkeypatch, lambda config: 0.1 * config["epochs"] ** exponent)
    sweep(GRID, "k=4", "transitions.axis=epochs")
    assert orchestrator.load(tmp_path / "store", "nearest_steps").status.tolist() == [status]


def test_batch_crossing_is_where_larger_batch_becomes_nearer(sweep, tmp_path, monkeypatch):
    def get_weight(config):  # At k = 11 both batch sizes have w = 0.3, not 1/2.
        return 1 / (1 + 7 / 3 * (config["k"] / 11) ** (config["batch_size"] / 8))

    patch_mixture_model(monkeypatch, get_weight)
    sweep(GRID, "epochs=1", "batch_size=[8, 12]")
    (actual,) = orchestrator.load(tmp_path / "store", "batch_crossings").itertuples()
    assert (actual.first, actual.second, actual.status) == (8, 12, "ok")
    assert 8 < actual.low < 11 < actual.high < 16


def test_log_has_lines_of_complete_curves_only(sweep, tmp_path, monkeypatch):
    patch_mixture_model(monkeypatch, compute_growing_weight)
    sweep(GRID, "epochs=[4, 256]", "k=[2, 4, 8, 16]")
    sweep(GRID, "epochs=4", "k=32")
    sweep(GRID, "epochs=[4, 256]", stop_after=0)
    store = open_store(tmp_path / "store")
    (line,) = format_complete_transitions(store)
    assert line.startswith("Transition at m=4, l=1, h=1, epochs=4: k* = ")
    sweep(GRID, "epochs=[4, 256]")
    censored = "Transition at m=4, l=1, h=1, epochs=256: above_grid, k* > 32"
    assert set(format_complete_transitions(store)) == {line, censored}
