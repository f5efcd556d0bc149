import pandas as pd
import pytest

from tests.support.fake_models import compute_memorization_weight, patch_mixture_model
from tests.support.tables import read_metrics

REFINE_GRID = """
cells: {task: linear_regression, d: 8, points: 6, noise: 0.5, k: [1, 16, 256], m: 4, l: 1, h: 1,
        epochs: 2, seed: [0, 1, 2]}
evaluate: {samples: 256, distributions: train, baselines: [memorization, ridge]}
refine: {tolerance: 0.03}
"""


@pytest.fixture
def run_refinement(sweep, tmp_path, monkeypatch):
    def run(k_star, *overrides, spread=1.0, store="store", **options):
        def get_weight(c):
            return compute_memorization_weight(k_star * spread ** (c["seed"] - 1), c["k"])

        patch_mixture_model(monkeypatch, get_weight)
        plan = sweep(REFINE_GRID, *overrides, store=store, **options)
        (actual,) = pd.read_parquet(tmp_path / store / "transitions").query("primary").itertuples()
        return actual, sorted(set(read_metrics(tmp_path / store).k)), plan

    return run


def test_refinement_converges_from_coarse_grid(run_refinement):
    coarse, _, _ = run_refinement(40, "refine=false")
    assert coarse.point > 50
    assert coarse.low < 40
    fine, k_values, _ = run_refinement(40)
    assert fine.point == pytest.approx(40, rel=0.03)
    assert len(k_values) <= 7
    assert run_refinement(40)[2].segments == []


def test_refinement_stops_when_seed_noise_exceeds_interpolation_error(run_refinement):
    actual, k_values, _ = run_refinement(40, "refine.tolerance=0.001", spread=1.4)
    assert actual.status == "ok"
    assert k_values == [1, 16, 32, 64, 256]
    _, no_spread_k_values, _ = run_refinement(40, "refine.tolerance=0.001", store="no_spread")
    assert len(no_spread_k_values) > len(k_values) + 1


@pytest.mark.parametrize(("k_star", "k_override"), [(100, "k=[2, 4]"), (3, "k=[64, 128]")])
def test_refinement_extends_range_when_censored(run_refinement, k_star, k_override):
    assert run_refinement(k_star, k_override)[0].point == pytest.approx(k_star, rel=0.05)


def test_refinement_enforces_step_budget_across_restarts(run_refinement, caplog):
    for _ in range(2):
        _, k_values, _ = run_refinement(40, "refine.steps=11")
        assert k_values == [1, 16, 64, 256]
    assert "above refine.tolerance=0.03. Increase refine.steps=11" in caplog.text


def test_refinement_adds_same_k_values_after_interruption(run_refinement):
    run_refinement(40, stop_after=14)
    assert run_refinement(40)[1] == run_refinement(40, store="fresh")[1]


def test_target_ratio_adds_seeds_only_near_transition(run_refinement, tmp_path):
    actual, _, _ = run_refinement(40, "refine={target_ratio: 1.15}", "seed=0", spread=1.03)
    assert 1.1499 < actual.high / actual.low <= 1.15
    k_values = read_metrics(tmp_path / "store").groupby("seed").k.unique()
    assert actual.seeds == len(k_values) >= 5
    assert all(20 < k < 80 for values in k_values[1:] for k in values)
    assert run_refinement(40, "refine={target_ratio: 1.15}", "seed=0")[2].segments == []


def test_target_ratio_warns_at_max_seeds(run_refinement, caplog):
    actual, _, _ = run_refinement(20, "refine={target_ratio: 1.3, max_seeds: 4}", spread=1.4)
    assert (actual.status, actual.seeds) == ("ok", 4)
    assert "above refine.target_ratio=1.3 for 1 of 1 curves" in caplog.text
