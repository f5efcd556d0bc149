import re

import pandas as pd
import pytest
import torch

import orchestrator
from orchestrator.errors import SweepError
from orchestrator.grid.source import SHIPPED_GRIDS
from tests.support.environments import ROOT
from tests.support.fake_models import compute_memorization_weight, patch_mixture_model
from tests.support.grids import SMALL_GRID
from trainables.training.pack import Pack


@pytest.fixture
def store(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.store.tables.ROWS_PER_FILE", 10)
    sweep(SMALL_GRID, "k=[2, 4, inf]", "n=[8, 16]", "epochs=[1, 2]", "evaluate.samples=8")
    return tmp_path / "store"


def test_load_filters_match_pandas_query(store):
    all_rows = orchestrator.load(store)
    assert len(list((store / "metrics").iterdir())) > 1
    for filters, query in [
        ({"estimator": "model"}, "estimator == 'model'"),
        ({"k": [2, "inf"], "epochs": range(2, 9)}, "k != 4 and epochs == 2"),
        ({"n": 8, "distribution": ("prior",)}, "n == 8 and distribution == 'prior'"),
        ({"n": 8, "config": all_rows.query("n == 16").config.iloc[0]}, "n == 0"),
        ({"k": []}, "n == 0"),
    ]:
        expected, actual = all_rows.query(query), orchestrator.load(store, **filters)
        assert len(actual) == len(expected)
        if len(expected):
            pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True))


def test_load_joins_settings_to_tables_without_config(store):
    runs = set(orchestrator.load(store, n=16, k=4).run_id)
    losses = orchestrator.load(store, "losses", n=16, k=4)
    assert set(losses.run_id) == runs
    assert (set(losses.n), "epochs" in losses) == ({16}, False)
    pairs = orchestrator.load(store, "pairs", epochs=2)
    assert {cell_id[-2:] for cell_id in pairs.cell_id} == {"-2"}
    assert set(orchestrator.load(store, "crossings").n) == {8, 16}


def test_load_error_names_invalid_filter_or_corrupt_file(store):
    with pytest.raises(ValueError, match="did you mean 'batch_size'"):
        orchestrator.load(store, batchsize=4)
    for filters in ({"m": "4"}, {"m": 4.5}, {"task": 3}):
        with pytest.raises(ValueError, match=r"(m|task) has type"):
            orchestrator.load(store, **filters)
    (store / "metrics/part-00000.parquet").write_text("truncated")
    with pytest.raises(SweepError, match=r"part-00000\.parquet is corrupt"):
        orchestrator.load(store, m=4)


def test_pandas_doc_examples_give_expected_results(sweep, tmp_path, monkeypatch):
    def compute_k_star(config):
        return config["m"] * config["epochs"] / 1800

    def train_with_decreasing_loss(pack, max_steps):
        if pack.step % 100 == 0:
            window = pack.weights.new_full((len(pack.weights), 1), 100 - pack.step / 100)
            pack.loss_sums = torch.cat([pack.loss_sums, window], 1)
        pack.step += 1
        return 1

    patch_mixture_model(
        monkeypatch, lambda config: compute_memorization_weight(compute_k_star(config), config["k"])
    )
    monkeypatch.setattr(Pack, "train_chunk", train_with_decreasing_loss)
    quickstart = (SHIPPED_GRIDS / "quickstart.yaml").read_text()
    sweep(quickstart, "evaluate.samples=64", store="results/quickstart")
    monkeypatch.chdir(tmp_path)
    page, namespace = (ROOT / "docs/guides/pandas.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)

    # Risk is half-way where (1 - w)^2 = 1/2, and a quarter of the way where w = 1/2.
    assert namespace["k_star"].loc[16, 2700] == pytest.approx(24 * 2.414 ** (1 / 3), rel=0.1)
    assert namespace["largest_pool"][16, 2700] == 16
    assert namespace["cost"].loc[1, 16] > 1 > 0.01 > abs(namespace["cost"].loc[64, 4])
    assert namespace["disagreement"].between(1, 1.2).all()
    assert namespace["progress"].tolist() == pytest.approx([1 - 76 / 81] * 2)
    assert (tmp_path / "risk.pdf").read_bytes().startswith(b"%PDF")


def test_losses_have_settings_before_any_cell_is_evaluated(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.execution.runner.CHECKPOINT_SECONDS", 0.0)
    sweep(stop_after=10)
    assert orchestrator.load(tmp_path / "store", "cells").empty
    assert sorted(orchestrator.load(tmp_path / "store", "losses").k) == [2, 4]
    assert orchestrator.load(tmp_path / "store", "losses", k=4).k.tolist() == [4]
