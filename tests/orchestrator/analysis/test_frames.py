import functools
import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import orchestrator
from orchestrator.analysis.frames import find_transitions
from tests.support.environments import ROOT

SCORES = [
    *("risk", "memorising_risk", "generalising_risk"),
    *("memorising_distance", "generalising_distance", "estimator_distance"),
]
REGRESSION_STORES = {
    "tiny-diversity-threshold": ["batch_size"],
    "tiny-mixture-map": ["epochs", "mlp_ratio"],
    "tiny-mlp-regression": ["m"],
    "tiny-task-diversity": ["m"],
    "tiny-transient-ridge": ["epochs"],
    "tiny-width": ["m"],
}
"""The settings that distinguish each store's curves."""
STORES = REGRESSION_STORES | {
    "capacity": ["m", "l", "h", "epochs"],
    "norm-bias": ["epochs"],
    "tiny-markov-mixtures": ["epochs"],
}


@pytest.fixture
def frame():
    index = pd.MultiIndex.from_product(
        [["adam", None], ["a", "b", "c"], [*2.0 ** np.arange(9), math.inf]],
        names=["optimizer", "seed", "k"],
    )
    frame = index.to_frame(index=False)
    k_star = np.where(frame.optimizer == "adam", 10, 40) * frame.seed.map(
        {"a": 0.9, "b": 1, "c": 1.1}
    )
    return frame.assign(position=expit(2 * np.log2(frame.k / k_star))).sample(
        frac=1, random_state=0
    )


def test_find_transitions_returns_row_per_curve(frame):
    actual = find_transitions(frame, by="optimizer")
    assert list(actual)[:6] == ["optimizer", "point", "low", "high", "seeds", "status"]
    assert actual.optimizer.fillna("").tolist() == ["adam", ""]
    assert actual.point.tolist() == pytest.approx([10, 40], rel=0.03)
    assert find_transitions(frame[:0], by=["optimizer"]).columns.equals(actual.columns)


def test_find_transitions_matches_analysis_of_published_store():
    store, filters = ROOT / "results/published/capacity", {"m": 16, "l": 4, "h": 4}
    metrics = orchestrator.load(store, distribution="train", **filters)
    risk = metrics.pivot(index=["epochs", "seed", "k"], columns="estimator", values="risk")
    position = (risk.model - risk.memorization) / (risk.shrinkage - risk.memorization)
    actual = find_transitions(position.rename("position").reset_index(), by=["epochs"])
    expected = orchestrator.load(store, "transitions", primary=True, **filters)
    for column, tolerance in (("point", 1e-5), ("low", 0.01), ("high", 0.01)):
        assert actual[column].tolist() == pytest.approx(expected[column].tolist(), rel=tolerance)


@functools.cache
def load_recipe():
    manual, namespace = (ROOT / "docs/reference/transitions.md").read_text(), {}
    exec(
        re.search(r"```python\n(import orchestrator\n+def read_scores.*?)```", manual, re.S)[1],
        namespace,
    )
    return namespace["read_scores"]


@pytest.mark.parametrize(("name", "by"), STORES.items())
def test_find_transitions_from_scores_equals_analysis_of_store(name, by):
    store = ROOT / "results/published" / name
    transitions = orchestrator.load(store, "transitions")
    frame = load_recipe()(store, *transitions.between[0].split(", "), by)
    columns = [*by, "point", "low", "high", "seeds", "status", "width"]
    for method, rows in transitions.groupby("method"):
        tables = find_transitions(frame, by=by, method=method), rows
        actual, expected = (table.sort_values(by, ignore_index=True)[columns] for table in tables)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5)


@pytest.mark.parametrize(("name", "by"), REGRESSION_STORES.items())
def test_positions_from_risks_accept_no_curve_that_store_refuses(name, by):
    store = ROOT / "results/published" / name
    blocks = load_recipe()(store, "memorization", "ridge", by).query("distribution == 'train'")
    means = blocks.groupby([*by, "seed", "k"])[SCORES].agg(lambda rows: np.mean([*rows]))
    gap = means.generalising_risk - means.memorising_risk
    positions = ((means.risk - means.memorising_risk) / gap).to_frame("position")
    accepted = orchestrator.load(store, "transitions", primary=True).query("status == 'ok'")[by]
    actual = find_transitions(positions, by=by).query("status == 'ok'")[by]
    assert len(actual.merge(accepted)) == len(actual)


@pytest.mark.parametrize(("value", "status"), [(math.nan, "diverged"), (2, "partly_learned")])
def test_find_transitions_explains_seeds_without_valid_positions(frame, value, status):
    frame.loc[(frame.seed != "a") & (frame.k > 16), "position"] = value
    assert find_transitions(frame[frame.optimizer.isna()]).status.tolist() == [status]


def test_missing_row_is_noted_and_does_not_bias_point():
    rows = itertools.product(range(2), zip((1, 8, 64, 512), (0, 0.49, 0.7, 1), strict=True))
    frame = pd.DataFrame(
        [("small", s, *row) for s, row in rows], columns=["size", "seed", "k", "position"]
    )
    expected = find_transitions(frame, by="size").point[0]
    frame.loc[1, "size"] = "small "
    actual = find_transitions(frame, by="size").iloc[0]
    assert actual.point == pytest.approx(expected)
    assert actual.note.endswith("seeds without the cells to decide: 0; cells left out: 1 missing")


def test_tracker_export_equals_clean_frame(frame):
    frame = frame.dropna().sort_index().rename(columns={"optimizer": "width"})
    frame.loc[0, "position"] = math.nan
    expected = find_transitions(frame, by="width")
    assert list(expected.filter(like="width")) == ["width", "transition_width"]
    export = frame.assign(position=frame.position.astype(object).fillna("NaN"), k=frame.k.map(str))
    for indexed in (export.set_index(["width", "seed"], drop=d) for d in (False, True)):
        assert find_transitions(indexed, by="width").equals(expected)


@pytest.mark.parametrize("column", ["k", "seed"])
def test_number_and_its_text_are_a_repeated_row(column):
    frame = pd.DataFrame({"seed": 4, "k": 4, "position": [0.1, 0.9], column: [4, "4"]})
    with pytest.raises(ValueError, match=r"several rows have seed=.*, k="):
        find_transitions(frame)


def test_scores_can_be_means_or_samples_and_nan_is_divergence():
    w = np.tile([1, 0.9, 0.1, 0], 3)
    values = (1 - w) ** 2, 0, 1, (1 - w) ** 2, w**2, 1
    frame = pd.DataFrame({"seed": np.repeat([0, 1, 2], 4), "k": [1, 2, 4, 8] * 3})
    frame = frame.assign(**dict(zip(SCORES, values, strict=True)))
    frame.loc[frame.seed == 2, "risk"] = math.nan
    (actual,) = find_transitions(frame).itertuples()
    assert (actual.point, actual.failed_seeds) == (pytest.approx(8**0.5), 1)
    samples = frame.assign(risk=[[risk] * 32 for risk in frame.risk])
    assert find_transitions(samples).point[0] == pytest.approx(actual.point)
    assert find_transitions(frame.assign(risk=math.nan)).status.tolist() == ["diverged"]
    with pytest.raises(ValueError, match="lacks estimator_distance"):
        find_transitions(frame.drop(columns="estimator_distance"))
    with pytest.raises(ValueError, match="'risk' must have a number, or 16 or more"):
        find_transitions(frame.assign(risk=[[1, 2]] * 12))
    with pytest.raises(ValueError, match="'crossover' needs rows whose distribution is 'prior'"):
        find_transitions(frame.assign(distribution="train"), method="crossover")


def test_find_transitions_uses_optional_columns(frame):
    frame = frame[frame.optimizer.isna()]
    assert (
        find_transitions(frame.assign(position_error=1)).status[0] == "baselines_indistinguishable"
    )
    assert find_transitions(frame.assign(pool_seed=7)).note[0].startswith("one pool")
    assert find_transitions(frame.query("seed != 'b' or k < 4")).note[0].endswith("decide: b")
    falling = frame.assign(position=1 - frame.position).rename(columns={"k": "step"})
    assert find_transitions(falling, "step").equals(find_transitions(falling, "step", None))
    assert find_transitions(falling, "step").point[0] == pytest.approx(40, rel=0.03)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"axis": "tasks"}, "column 'tasks'"),
        ({}, {"by": ["optimiser"]}, "column 'optimiser'"),
        ({}, {"by": ["seed"]}, "by cannot contain 'seed'"),
        ({}, {"by": []}, r"several rows have seed='\w', k=\w+"),
        ({"k": -1}, {"by": ["optimizer", "row"]}, "column 'k' .* got -1"),
        ({"position": "high"}, {}, "column 'position' .* got 'high'"),
        ({"position": math.inf}, {}, "column 'position' .* got inf"),
        ({"position_error": -0.1}, {}, "column 'position_error' .* got -0.1"),
        ({"seed": None}, {}, "column 'seed' has a missing value"),
    ],
)
def test_find_transitions_names_invalid_column_or_value(frame, columns, options, message):
    with pytest.raises(ValueError, match=message):
        find_transitions(frame.assign(row=frame.index, **columns), **{"by": "optimizer"} | options)
