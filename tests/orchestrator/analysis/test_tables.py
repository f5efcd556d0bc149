"""Tests the transitions, regimes and scaling tables on fake models with known behaviour."""

import math

import pandas as pd
import pytest

from orchestrator.analysis.tables import analyze_store
from orchestrator.errors import UsageError
from orchestrator.store.layout import open_store
from tests.support.fake_models import compute_memorization_weight, patch_mixture_model

GRID = """
cells: {task: normal_means, k: [1, 2, 4, 8, 16, 32], m: [1, 4, 16], l: 1, h: 1, epochs: 1,
        seed: [0, 1, 2]}
evaluate: {samples: 64}
"""


@pytest.fixture
def read_table(tmp_path):
    return lambda name: pd.read_parquet(tmp_path / "store" / name)


def compute_sqrt_law_weight(config):
    """Return a w that crosses 1/2 at k = 3 sqrt(m), varying by 5% between seeds."""
    k_star = 3 * config["m"] ** 0.5 * 1.05 ** (config["seed"] - 1)
    return compute_memorization_weight(k_star, config["k"])


def test_regimes_has_weight_residual_and_nearest_baseline(sweep, read_table, monkeypatch):
    weights = {2: 1.0, 4: 0.3, 8: 0.0, 16: -2.0}
    patch_mixture_model(monkeypatch, lambda config: weights[config["k"]], noise=0.1)
    baselines = "evaluate.baselines=[memorization, shrinkage, oracle, zero]"
    sweep(GRID, "k=[2, 4, 8, 16]", "m=4", "seed=0", baselines)
    cells = read_table("regimes").query("distribution == 'train'")
    assert cells.w.tolist() == pytest.approx(list(weights.values()), abs=0.01)
    assert cells.residual.tolist() == pytest.approx([0.01] * 4, rel=0.1)
    assert cells.regime.tolist() == ["memorising", "in_between", "generalising", "not_learned"]
    # The oracle equals shrinkage here, and sorts first, but `sees_the_truth` excludes it.
    assert cells.nearest.tolist()[:3] == ["memorization", "shrinkage", "shrinkage"]


def test_regime_is_generalising_or_not_learned_without_pool(sweep, read_table, monkeypatch):
    patch_mixture_model(monkeypatch, lambda config: config["epochs"] / 2, ("shrinkage", "zero"))
    sweep(GRID, "k=inf", "m=4", "seed=0", "epochs=[0, 2]")
    regimes = read_table("regimes").groupby("epochs").regime.first()
    assert regimes.tolist() == ["not_learned", "generalising"]
    assert read_table("regimes").w.isna().all()


def test_scaling_recovers_power_law_and_lists_censored_curve(sweep, read_table, monkeypatch):
    patch_mixture_model(monkeypatch, compute_sqrt_law_weight)
    sweep(GRID, "m=[1, 4, 16, 256]")
    assert len(read_table("crossings")) == 4 * 3 * 3
    fits = read_table("scaling").query("method == 'mixture_weight'")
    expected = [["local", 1, 4], ["local", 4, 16], ["power_law", 1, 16]]
    assert fits[["fit", "start", "end"]].to_numpy().tolist() == expected
    assert ((fits.low < 0.5) & (fits.high > 0.5) & (fits.high - fits.low < 0.3)).all()
    assert fits.significant.all()
    assert set(fits.censored) == {"m = 256: above_grid"}
    assert fits.m.isna().all()
    assert fits.iloc[-1].lack_of_fit < 1.02
    assert fits.iloc[-1].k_at_start == pytest.approx(3, rel=0.05)


def test_scaling_reports_lack_of_fit_when_curve_flattens(sweep, read_table, monkeypatch):
    k_stars = {1: 2, 4: 16, 16: 16}
    patch_mixture_model(monkeypatch, lambda c: compute_memorization_weight(k_stars[c["m"]], c["k"]))
    sweep(GRID, "seed=0")
    fits = read_table("scaling").query("method == 'mixture_weight'")
    assert fits.slope.tolist() == pytest.approx([1.5, 0, 0.75], abs=0.01)
    assert fits.iloc[-1].lack_of_fit == pytest.approx(2, rel=0.01)
    assert fits.low.isna().all()
    assert read_table("transitions").note.str.contains("one seed").all()


@pytest.mark.parametrize("between", [("memorization", "shrinkage"), ("shrinkage", "memorization")])
def test_analyze_store_supports_width_axis_in_either_estimator_order(
    sweep, read_table, monkeypatch, tmp_path, between
):
    patch_mixture_model(monkeypatch, compute_sqrt_law_weight)
    sweep(GRID, "m=[1, 2, 4, 8, 16]", "k=[1, 6, 32]")
    analyze_store(open_store(tmp_path / "store"), {"axis": "m", "between": between})
    actual = (
        read_table("transitions").query("method == 'mixture_weight' and axis == 'm'").set_index("k")
    )
    assert actual.status.to_dict() == {1: "below_grid", 6: "ok", 32: "above_grid"}
    assert actual.low[6] < 4 < actual.high[6]
    assert actual.m.isna().all()


@pytest.mark.parametrize(
    ("cells", "between"),
    [
        (["task=linear_regression", "d=3"], ("least_squares", "zero")),
        (["noise={choice: [0.2, 0.8]}"], ("bayes_mixture", "james_stein")),
    ],
)
def test_transitions_supports_epochs_axis_with_any_estimator_pair(
    sweep, read_table, monkeypatch, cells, between
):
    patch_mixture_model(
        monkeypatch, lambda c: 1 - compute_memorization_weight(11, c["epochs"]), between
    )
    transitions = f"transitions={{axis: epochs, between: {list(between)}}}"
    evaluate = f"evaluate={{baselines: {list(between)}, samples: 512}}"
    sweep(GRID, *cells, "k=inf", "m=4", "epochs=[2, 4, 8, 16, 32]", transitions, evaluate)
    actual = read_table("transitions").set_index("method").loc["mixture_weight"]
    assert (actual.axis, actual.status) == ("epochs", "ok")
    assert actual.low < 11 < actual.high < 14


def test_replicates_are_combinations_of_seeds(sweep, read_table, monkeypatch):
    patch_mixture_model(monkeypatch, compute_sqrt_law_weight)
    grid = GRID, "m=4", "k=[2, 4, 8, 16]", "seed=0", "init_seed=[0, 1]"
    for pool_seeds, seed_count, has_interval in (([0], 2, False), ([0, 1], 4, True)):
        sweep(*grid, f"pool_seed={pool_seeds}")
        (row,) = read_table("transitions").query("method == 'mixture_weight'").itertuples()
        assert (row.status, row.seeds) == ("ok", seed_count)
        assert (row.low < 6 / 1.05 < row.high) == has_interval
    assert len(read_table("crossings").groupby(["pool_seed", "init_seed"])) == 4


def test_seed_that_diverges_above_transition_is_counted_apart(sweep, read_table, monkeypatch):
    patch_mixture_model(monkeypatch, compute_sqrt_law_weight)
    sweep(GRID, "m=4", "k=[1, 2, 4]")
    sweep(GRID, "m=4", "seed=[0, 1]")
    monkeypatch.undo()
    variants = "variants=[{seed: [0, 1]}, {seed: 2, k: [1, 2, 4]}, {seed: 2, k: [8, 16], lr: 1e38}]"
    sweep(GRID, "m=4", variants, "transitions.ignore=lr")
    (row,) = read_table("transitions").query("primary").itertuples()
    assert (row.status, row.seeds, row.failed_seeds) == ("ok", 2, 1)
    assert row.note.endswith("(33%) that did not learn: 1 diverged; cells left out: 2 diverged")
    statuses = read_table("crossings").query("method == 'risk_midpoint'").status
    assert statuses.tolist() == ["ok", "ok", "diverged"]


def test_note_names_zero_as_cause_of_censored_curve(sweep, read_table, monkeypatch):
    patch_mixture_model(monkeypatch, lambda config: float(config["epochs"] > 0))
    sweep(GRID, "m=4", "k=4", "seed=0", "epochs=[0, 1, 2]", "transitions.axis=epochs")
    (row,) = read_table("transitions").query("primary").itertuples()
    assert row.status == "below_grid"
    assert "epochs = 0 is skipped, because the axis is logarithmic" in row.note


def test_transitions_counts_diverged_and_missing_cells(sweep, read_table):
    grid = GRID + "transitions: {ignore: lr}\nvariants: [{k: [1, 2]}, {k: 4, lr: 1e30}]"
    sweep(grid, "m=4", "seed=0", "epochs=3")
    sweep(grid, "m=4", "seed=[0, 1]", "epochs=3", stop_after=0)
    assert read_table("transitions").note.str.endswith("left out: 1 diverged, 3 missing").all()
    assert set(read_table("transitions").left_out) == {4}


@pytest.mark.parametrize(
    "overrides",
    [
        {"axis": "epoch"},
        {"between": ["shrinkage", "ridge"]},
        {"distribution": "x"},
        {"n_examples": 9},
    ],
)
def test_analyze_store_preserves_tables_on_invalid_option(sweep, read_table, tmp_path, overrides):
    sweep()
    with pytest.raises(UsageError, match=next(iter(overrides)).replace("_", "-")):
        analyze_store(open_store(tmp_path / "store"), overrides)
    assert len(read_table("transitions")) == 3
    assert math.isnan(read_table("transitions").k[0])
