"""Tests statuses, points and intervals on series of known positions."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from orchestrator.analysis.notes import generate_seed_notes
from orchestrator.analysis.replicates import Replicate, estimate_transition
from tests.support.grids import SMALL_GRID
from tests.support.simulated_curves import build_series, make_replicate
from tests.support.tables import read_metrics

RISING = [0, 0.05, 0.25, 0.75, 0.95, 1]


def estimate(*seeds, error=0.0, is_rising=True):
    """Return the `transitions` columns of seeds whose positions are at k = 1, 2, 4, ..."""
    replicates = {make_replicate(i): build_series(y, error) for i, y in enumerate(seeds)}
    transition = estimate_transition(replicates, is_rising)
    return transition.to_row() | {"note": "; ".join(generate_seed_notes(transition))}


def test_point_is_interpolated_in_log_k_in_either_direction():
    assert estimate(RISING)["point"] == pytest.approx(math.sqrt(4 * 8))
    assert estimate([1, 0.8, 0.2], is_rising=False)["point"] == pytest.approx(math.sqrt(2 * 4))
    assert estimate([1, 0.9, 0.8], is_rising=False)["status"] == "above_grid"


@pytest.mark.parametrize(
    ("positions", "error", "status", "low", "high"),
    [
        ([0, 0.1, 0.3], 0.01, "above_grid", 4, None),
        ([0.7, 0.9, 1], 0.01, "below_grid", None, 1),
        ([0, 0.9, 0.1, 1], 0.01, "non_monotone", None, None),
        ([0, 0.1, 0.45, 0.6], 0.01, "in_between", 2, None),
        ([0.4, 0.6, 0.9, 1], 0.01, "in_between", None, 4),
        ([0.45, 0.55, 0.45, 0.55], 0.001, "in_between", None, None),
        ([0, 0.1, math.nan], 0.01, "baselines_indistinguishable", 2, None),
        ([0, 0.1, 0.9], [0.01, 0.01, 0.5], "baselines_indistinguishable", 2, None),
        ([0, 0.1, "not_learned", "not_learned"], 0.01, "partly_learned", 2, None),
        ([0.6, "not_learned", "not_learned"], 0.01, "below_grid", None, 1),
        (["not_learned"] * 3, 0.01, "not_learned", None, None),
        ([0, 0.1, "diverged"], 0.01, "diverged", 2, None),
        ([0, 0.1, "unfinished"], 0.01, "unfinished", 2, None),
    ],
)
def test_curve_without_transition_has_status_and_bounds(positions, error, status, low, high):
    for seed_count in (1, 3):
        actual = estimate(*[positions] * seed_count, error=error)
        assert [actual[c] for c in ("status", "point", "low", "high")] == [status, None, low, high]


def test_one_seed_has_point_without_interval():
    actual = estimate(RISING, error=0.01)
    assert (actual["status"], actual["low"], actual["high"]) == ("ok", None, None)


def test_step_has_its_whole_bracket_as_interval():
    actual = estimate(*[[0, 0, 0, 1, 1, 1]] * 3)
    assert (actual["low"], actual["high"]) == (4, 8)


def test_plateau_at_one_half_is_inside_interval():
    actual = estimate(*[[0, 0, 0.5, 0.5, 0.5, 1, 1]] * 3)
    assert actual["low"] <= 4 < 16 <= actual["high"]


def test_linear_curves_give_geometric_mean_and_t_interval():
    octaves = np.array([3.2, 3.6, 4.3])
    actual = estimate(*(0.5 + 0.1 * (np.arange(9) - octave) for octave in octaves))
    assert actual["point"] == pytest.approx(stats.gmean(2**octaves))
    low, high = stats.ttest_1samp(octaves, 0).confidence_interval(0.9)
    # So shallow a curve could bend inside its bracket, which adds a little on each side.
    assert low - 0.06 < math.log2(actual["low"]) < low
    assert high < math.log2(actual["high"]) < high + 0.06


@pytest.mark.parametrize("slope", [1, 2, 3])
def test_width_is_that_of_logistic_curve(slope):
    actual = estimate(expit(slope * (np.arange(9) - 4.3)))
    assert math.log2(actual["width"]) == pytest.approx(2 * math.log(3) / slope, rel=0.01)


def test_curve_that_returns_lists_its_crossings():
    actual = estimate(*[[0, 0.3, 0.7, 0.7, 0.3, 0]] * 3)
    assert actual["status"] == "non_monotone"
    assert actual["crossings"] == pytest.approx([2**1.5, 2**3.5])


@pytest.mark.parametrize(
    ("third_seed", "status", "seed_count"),
    [
        ([0, 0, 0, 0.1, 0.2, 0.3], "above_grid", 3),
        ([0, 0.05, 0.25, *["diverged"] * 3], "ok", 2),
        ([0, 0.05, 0.25, *["not_learned"] * 3], "ok", 2),
        (RISING[::-1], "non_monotone", 3),
        ([0, 0.05, 0.25, *["unfinished"] * 3], "ok", 2),
        ([0, 0.05], "ok", 2),
        ([0, 0.9, 0, 0.2, 0.9, 1], "ok", 3),
    ],
)
def test_seed_censors_curve_only_if_it_has_cells_to_decide(third_seed, status, seed_count):
    actual = estimate(RISING, RISING, third_seed)
    assert (actual["status"], actual["seeds"]) == (status, seed_count)


def test_only_seed_that_misses_its_bracket_is_omitted():
    actual = estimate(RISING, RISING, [0, 0.2, 0.8], [0, 0.2, 0.4])
    assert actual["point"] == estimate(RISING, RISING, [0, 0.2, 0.8])["point"]
    assert (actual["seeds"], actual["note"]) == (3, "seeds without the cells to decide: 3")


@pytest.mark.parametrize(
    ("reason", "failed_count", "status"),
    [
        ("diverged", 1, "ok"),
        ("diverged", 3, "ok"),
        ("not_learned", 1, "ok"),
        ("not_learned", 2, "not_learned"),
    ],
)
def test_transition_is_that_of_seeds_that_learned(reason, failed_count, status):
    learned = [RISING] * (4 - failed_count)
    actual = estimate(*learned, *[[reason] * 6] * failed_count)
    assert actual["status"] == status
    if status == "ok":
        assert actual["point"] == estimate(*learned)["point"]
        assert (actual["seeds"], actual["failed_seeds"]) == (len(learned), failed_count)
        assert f"{failed_count} of 4 seeds ({25 * failed_count}%) that did not" in actual["note"]


def test_two_clusters_of_seeds_are_noted_and_one_rarely_is():
    def find_note(octaves):
        return estimate(*(expit(2 * (np.arange(11) - octave)) for octave in octaves))["note"]

    assert find_note([3, 3, 3, 3, 6, 6]) == "two clusters of seeds: 4 near 8, 2 near 64"
    rng = np.random.default_rng(0)
    for seed_count in (4, 10):
        notes = [find_note(rng.normal(5, 1, seed_count)) for _ in range(200)]
        assert sum("clusters" in note for note in notes) <= 0.05 * len(notes)


@pytest.mark.parametrize("reason", ["unfinished", "diverged"])
def test_lost_cell_in_bracket_does_not_bias_point(reason):
    complete = [0, 0.45, 0.8, 0.9, 1]
    actual = estimate(complete, complete, [0, reason, 0.8, 0.9, 1])
    assert (actual["point"], actual["seeds"]) == (estimate(complete)["point"], 2)
    assert estimate(complete, complete, [0, 0.45, 0.8, reason, 1])["seeds"] == 3


def test_replicates_that_share_pool_count_as_one_sample():
    curves = [build_series(expit(2 * (np.arange(9) - octave))) for octave in (4.0, 4.6)]
    pools = {make_replicate(pool): series for pool, series in enumerate(curves)}
    repeated = {Replicate(0, p, i, 0): s for p, s in enumerate(curves) for i in range(4)}
    expected, actual = (estimate_transition(r, True).overall for r in (pools, repeated))
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))
    one_pool = {Replicate(0, 0, init, 0): series for init, series in enumerate(curves)}
    assert math.isnan(estimate_transition(one_pool, True).overall.low)
    assert estimate_transition(one_pool, True, has_pool=False).overall.low == expected.low


def test_transition_matches_risk_midpoint_of_trained_sweep(sweep, tmp_path):
    sweep(
        SMALL_GRID, "k=[1, 4, 32, inf]", "m=16", "seed=[0, 1]", "epochs=[0, 400]", "lr=3e-3", "n=32"
    )
    actual = pd.read_parquet(tmp_path / "store/transitions").query("primary").set_index("epochs")
    assert actual.status.to_dict() == {0: "not_learned", 400: "ok"}
    assert actual.k.isna().all()
    assert actual.point.isna().tolist() == [True, False]

    scored = read_metrics(tmp_path / "store").query("distribution == 'train' and epochs == 400")
    risks = scored.pivot(index=["seed", "k"], columns="estimator", values="risk").dropna()
    position = (risks.model - risks.memorization) / (risks.shrinkage - risks.memorization)
    by_seed = [np.interp(0.5, position[seed], np.log(position[seed].index)) for seed in (0, 1)]
    assert actual.point[400] == pytest.approx(math.exp(np.mean(by_seed)), rel=1e-5)
    assert actual.low[400] < actual.point[400] < actual.high[400]
