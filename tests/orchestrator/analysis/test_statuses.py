"""Tests that a model that has not learned both estimators has no transition."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.analysis.methods import (
    Comparison,
    Position,
    compute_prediction_position,
    exceeds_risk_margin,
    find_unlearned,
)
from orchestrator.analysis.replicates import estimate_transition
from orchestrator.analysis.tables import analyze_store
from orchestrator.analysis.transitions import build_series
from orchestrator.store.layout import open_store
from tests.support.environments import ROOT
from tests.support.simulated_curves import make_replicate


def simulate_status(rng, get_skill, seed_count, spacing, prior_mean, signal):
    """Return the status of models that predict `skill` of an ideal model's use of the prompt.

    A target is `prior_mean` + a + b. The generalising estimator knows a, which has the variance
    `signal`, and the memorising one also knows b. The ideal model's transition is at k = 32.
    """
    keys = [(make_replicate(s), 2**x) for s in range(seed_count) for x in np.arange(0, 11, spacing)]
    k = np.array([k for _, k in keys])[:, None, None]
    a, b, noise = rng.normal(size=(3, len(keys), 16, 32))
    a, b = a * signal**0.5, b * (1 - signal) ** 0.5
    target = first = prior_mean + a + b
    second = prior_mean + a
    model = prior_mean + get_skill(k) * (a + b / (1 + (k / 32) ** 2)) + 0.05 * noise
    pairs = [(model, target), (first, target), (second, target), (model, first), (model, second)]
    pairs += [(first, second), (prior_mean, target)]
    comparison = Comparison(*(((x - y) ** 2).mean(-1) for x, y in pairs))
    position = compute_prediction_position(comparison)
    replicates = build_series(keys, position, position, find_unlearned(comparison, comparison))
    return estimate_transition(replicates, is_rising=True).overall.status


@pytest.mark.parametrize(
    ("get_skill", "status"),
    [(lambda k: 1, "ok"), (lambda k: 0, "not_learned"), (lambda k: k < 12, "partly_learned")],
    ids=["trained", "untrained", "collapsed"],
)
@pytest.mark.parametrize(("prior_mean", "signal"), [(0, 0.6), (3, 0.35)])
def test_status_matches_simulated_model(get_skill, status, prior_mean, signal):
    rng = np.random.default_rng(0)
    statuses = [
        simulate_status(rng, get_skill, seed_count, spacing, prior_mean, signal)
        for seed_count in range(1, 11)
        for spacing in (2, 1, 0.25)
    ]
    assert statuses.count(status) > 0.95 * len(statuses)


def test_model_that_ignores_prompt_is_unlearned_if_gain_is_within_margin():
    risks = [np.full((2, 16), risk) for risk in (0.1, 0.9, 1.0)]
    model_risk = np.array([[1.0], [0.93]]).repeat(16, 1)
    comparison = Comparison(model_risk, *risks[:2], model_risk, model_risk - 0.9, *risks[1:])
    assert find_unlearned(comparison, comparison).tolist() == [True, False]


def test_small_excess_over_two_exact_estimators_is_learned_if_predictions_match_one():
    zero, to_second = np.zeros((2, 16)), np.array([[0.01], [0.5]]).repeat(16, 1)
    train = Comparison(zero + 0.1, *[zero] * 6)
    shifted = train._replace(
        model_to_first=1 - to_second, model_to_second=to_second, first_to_second=zero + 1
    )
    assert find_unlearned(shifted, train).tolist() == [False, True]


@pytest.mark.parametrize("excess", [0.11, 0.12, 0.15])
def test_fewer_samples_do_not_hide_excess_risk(excess):
    """The margin at a risk of 1/2 is 0.11."""
    rng, reference = np.random.default_rng(0), np.full((400, 16), 0.5)
    for deviation in (0.01, 0.05, 0.2):
        model_risk = reference + rng.normal(excess, deviation, reference.shape)
        is_worse = exceeds_risk_margin(model_risk, reference, reference * np.nan)
        assert is_worse.mean() > 0.9


def test_classifier_at_chance_on_fresh_functions_has_no_transition(sweep, tmp_path):
    grid = """
    cells: {task: "tests.support.majority_task:Majority", lr: 0.01, k: [1, 2, 8, 32], m: 8, l: 1,
            h: 2, epochs: 150, seed: [0, 1]}
    evaluate: {samples: 256}
    """
    sweep(grid)
    assert "ok" not in set(orchestrator.load(tmp_path / "store", "transitions").status)
    risks = orchestrator.load(tmp_path / "store", distribution="prior")
    chance = risks.query("estimator.str.endswith('Bayes') and n_examples == 0").risk.mean()
    assert risks.query("estimator == 'model'").groupby("k").risk.mean().min() > chance - 0.02


@pytest.mark.parametrize(("gain", "status"), [(0.9, "ok"), (math.nan, "ok"), (0.3, "in_between")])
def test_generalising_needs_gain_on_fresh_functions(gain, status):
    keys = [(make_replicate(0), k) for k in (1, 2, 4, 8)]
    position = Position(np.array([0, 0.2, 0.8, 1]), np.zeros(4))
    gains = np.array([math.nan, math.nan, 0, gain])
    replicates = build_series(keys, position, position, [False] * 4, gains)
    assert estimate_transition(replicates, is_rising=True).overall.status == status


def test_regression_after_ten_steps_has_no_transition(sweep, tmp_path):
    sweep(
        """
        cells: {task: linear_regression, d: 4, points: 8, noise: 0.5, k: [1, 2, 8, 64], m: 8, l: 1,
                h: 1, epochs: [10, 20], seed: [0, 1]}
        evaluate: {baselines: [memorization, ridge], samples: 512}
        """
    )
    assert set(pd.read_parquet(tmp_path / "store/transitions").status) <= {"not_learned"}
    assert pd.read_parquet(tmp_path / "store/scaling").slope.isna().all()


def analyze_published(name, tmp_path):
    store = shutil.copytree(ROOT / "results/published" / name, tmp_path / name)
    analyze_store(open_store(store))
    actual = orchestrator.load(store, "transitions")
    published = orchestrator.load(ROOT / "results/published" / name, "transitions")
    pd.testing.assert_frame_equal(published, actual)
    return actual, orchestrator.load(store, "scaling")


def test_published_narrow_model_has_no_transition_by_any_method(tmp_path):
    transitions, fits = analyze_published("tiny-task-diversity", tmp_path)
    assert set(transitions.query("m < 32").status) == {"partly_learned"}
    (wide,) = transitions.query("m == 32 and primary").itertuples()
    assert (wide.status, wide.note) == (
        "ok",
        "partly_learned at the longest prompt, n_examples = 7",
    )
    assert fits.slope.isna().all()


def test_published_capacity_curves_are_ok_and_other_distribution_is_no_disagreement(tmp_path):
    transitions, _ = analyze_published("capacity", tmp_path)
    assert set(transitions.query("epochs >= 300").status) == {"ok"}
    assert (transitions.low.isna() == (transitions.seeds == 1)).all()
    assert set(transitions.query("primary").seeds) == {3}
    assert not transitions.note.str.contains("disagrees").any()


def test_published_methods_on_one_distribution_can_disagree(tmp_path):
    transitions, _ = analyze_published("tiny-mixture-map", tmp_path)
    notes = transitions.query("epochs == 12800 and mlp_ratio == 8").set_index("method").note
    assert "disagrees with risk_midpoint" in notes["mixture_weight"]
