import json

import numpy as np
import pytest
from scipy import stats

import orchestrator
from orchestrator.commands.compare import compare_transitions, print_comparisons
from orchestrator.errors import UsageError
from orchestrator.store.layout import open_store
from tests.support.environments import ROOT
from tests.support.fake_models import compute_memorization_weight, patch_mixture_model

CAPACITY = ROOT / "results/published/capacity"
GRID = """
cells: {task: normal_means, n: 16, k: [1, 2, 4, 8, 16, 32], m: 4, l: 1, h: 1, epochs: 1,
        seed: [0, 1, 2]}
evaluate: {samples: 32, distributions: train}
"""


def test_paired_ratio_includes_interval_of_paired_t_test(capsys):
    rows = compare_transitions(open_store(CAPACITY), "epochs")
    assert [row["first"] for row in rows] == [100, 300, 900, 2700, 8100, 24300, 72900]
    crossings = orchestrator.load(CAPACITY, "crossings", method="risk_midpoint", m=16, l=4, h=4)
    points = np.log(crossings.pivot(index="seed", columns="epochs", values="point"))
    low, high = stats.ttest_rel(points[100_000], points[72_900]).confidence_interval(0.9)
    actual = json.loads(json.dumps(rows, allow_nan=False))[-1]
    assert actual["ratio"] == pytest.approx(np.exp((low + high) / 2))
    assert actual["low"] < np.exp(low) < np.exp(high) < actual["high"] < 1.15
    assert [row["significant"] for row in rows] == [True] * 6 + [False]
    assert (actual["seeds"], actual["m"], "epochs" in actual) == (3, 16, False)
    print_comparisons(rows, "epochs")
    out = capsys.readouterr().out
    assert "72,900 -> 100,000   1.044" in out
    assert f"Comparisons: {actual['comparisons']}." in out
    assert actual["comparisons"] == 7


def test_one_shared_seed_gives_no_interval(sweep, tmp_path, monkeypatch):
    patch_mixture_model(monkeypatch, lambda c: compute_memorization_weight(c["m"] * 0.7, c["k"]))
    sweep(GRID + "variants: [{m: 4}, {m: 8, seed: 0}]", "epochs=0")
    (row,) = compare_transitions(open_store(tmp_path / "store"), "m")
    assert (row["ratio"], row["seeds"], row["low"]) == (pytest.approx(2, 0.05), 1, None)


def test_censored_curve_has_no_ratio():
    row = compare_transitions(open_store(CAPACITY.with_name("tiny-task-diversity")), "m")[0]
    assert (row["ratio"], row["note"]) == (None, "8: partly_learned; 16: partly_learned")


@pytest.mark.parametrize(
    ("by", "override", "first", "second"),
    [
        ("lr_schedule", "lr_schedule=[triangle, constant]", "constant", "triangle"),
        ("model", "model=[gpt2, encoder]", "encoder", "gpt2"),
        ("early_stopping.patience", "early_stopping=[{patience: 10}, {patience: 2}]", 2, 10),
    ],
)
def test_any_setting_can_be_compared(sweep, tmp_path, monkeypatch, by, override, first, second):
    def get_weight(config):
        value = config["early_stopping"]["patience"] if "." in by else config[by]
        k_star = (6 if value == second else 3) * 1.3 ** config["seed"]
        return compute_memorization_weight(k_star, config["k"])

    patch_mixture_model(monkeypatch, get_weight)
    sweep(GRID, override, "epochs=0")
    (row,) = compare_transitions(open_store(tmp_path / "store"), by)
    assert (row["first"], row["second"], row["seeds"]) == (first, second, 3)
    assert 1.6 < row["low"] < 2 < row["high"] < 2.5


@pytest.mark.parametrize("by", ["epoch", "seed", "k", "lr"])
def test_setting_that_does_not_vary_is_named(by):
    with pytest.raises(UsageError, match=f"'{by}' does not vary .* epochs, h, l"):
        compare_transitions(open_store(CAPACITY), by)
