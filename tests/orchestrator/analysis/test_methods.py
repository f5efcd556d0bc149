"""Tests evaluation, storage and analysis on fake models with a known mixture weight."""

import math

import pandas as pd
import pytest

from tests.support.fake_models import patch_mixture_model

GRID = """
cells: {task: linear_regression, d: 4, points: 8, noise: 0.5, m: 4, l: 1, h: 1, epochs: 0,
        k: [2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096], seed: [0, 1, 2]}
evaluate: {baselines: [memorization, ridge], samples: 512}
"""


@pytest.fixture
def estimate_transitions(sweep, tmp_path, monkeypatch):
    def run_sweep(get_weight, noise):
        patch_mixture_model(monkeypatch, lambda config: get_weight(config["k"]), noise=noise)
        sweep(GRID)
        return pd.read_parquet(tmp_path / "store/transitions").set_index("method")

    return run_sweep


@pytest.mark.parametrize("noise", [0.3, 1.0])
def test_methods_find_no_transition_for_noisy_memoriser(estimate_transitions, noise):
    actual = estimate_transitions(lambda k: 1.0, noise)
    assert len(actual) == 3
    assert "ok" not in set(actual.status)
    assert actual.point.isna().all()


def test_methods_recover_known_transition_despite_noise(estimate_transitions):
    actual = estimate_transitions(lambda k: 1 / (1 + (k / 20) ** 2), noise=0.3)
    assert actual.primary.to_dict() == {m: m == "mixture_weight" for m in actual.index}
    for method in ("mixture_weight", "crossover"):
        assert actual.status[method] == "ok"
        assert actual.low[method] < 20 < actual.high[method] < 1.5 * actual.low[method]
    assert math.isnan(actual.n_examples["mixture_weight"])
