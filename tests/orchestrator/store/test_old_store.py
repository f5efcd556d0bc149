"""`stores/format-1` is from the first release. It must stay readable; never regenerate it."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli import app
from orchestrator.store.configs import complete_config
from orchestrator.store.layout import open_store
from orchestrator.store.manifest import read_latest_manifest
from orchestrator.store.schema import FORMAT_VERSION, TABLES
from tests.support.environments import ROOT
from tests.support.tables import read_metrics
from trainables.cell import Cell

RELEASED_TASKS = ["linear_regression", "sparse_regression", "relu_network", "decision_tree"]


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(ROOT / "tests/stores/format-1", tmp_path / "store")


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_format_1_store_supports_status_analyze_and_report(store):
    counts = json.loads(invoke_cli("status", store, "--json").stdout)
    assert counts == {"done": 2, "pending": 0, "diverged": 2, "failed": 0}
    for table, schema in TABLES.items():
        assert set(schema.names) <= set(orchestrator.load(store, table))
    stored = pd.read_parquet(store / "transitions")
    assert invoke_cli("analyze", store).exit_code == 0
    actual = pd.read_parquet(store / "transitions")
    assert actual.method.tolist() == stored.method.tolist()
    assert set(actual.status) == {"not_learned"}  # After 20 steps.
    assert invoke_cli("report", store).stdout == f"Report: {store}/report.html\n"


def test_format_1_weights_reproduce_metrics_and_runs_resume(store, sweep):
    grid, stored = read_latest_manifest(open_store(store)).grid, read_metrics(store)
    assert sweep(grid).segments == []
    shutil.rmtree(store / "metrics")
    assert sweep(grid).steps == 0
    actual = read_metrics(store).assign(config=stored.config)  # It names more settings now.
    pd.testing.assert_frame_equal(actual, stored, rtol=1e-4)
    assert sweep(grid, "lr=1e-3", "epochs=25").steps == 2 * 5


def test_sweep_migrates_format_1_and_retains_every_row(store, sweep):
    grid, before = read_latest_manifest(open_store(store)).grid, pd.read_parquet(store / "cells")
    assert orchestrator.load(store, "cells", device="cpu").backend.isna().tolist() == [True, True]
    sweep(grid, "lr=1e-3", "epochs=25")
    assert json.loads((store / "format.json").read_text()) == {"iclsweep_format": 2}
    after = pd.read_parquet(store / "cells")
    pd.testing.assert_frame_equal(after[:2].drop(columns="backend"), before)
    assert after.backend.fillna("").tolist() == ["", "", "numba", "numba"]


def test_rows_staged_by_format_1_are_compacted(store, sweep):
    staged = pa.BufferOutputStream()
    for table in ("pairs", "metrics", "losses", "projections", "failures", "cells"):
        rows = pq.read_table(store / table)
        with pa.ipc.new_stream(staged, rows.schema) as stream:
            stream.write_table(rows)
    open_store(store).write("_inbox/1-0.arrows", staged.getvalue())
    shutil.rmtree(store / "cells")
    assert sweep(read_latest_manifest(open_store(store)).grid).segments == []
    assert pd.read_parquet(store / "cells").backend.isna().tolist() == [True, True]


@pytest.mark.parametrize("command", ["run quickstart --results", "analyze", "report", "status"])
def test_newer_format_is_rejected_without_writes(store, command):
    (store / "format.json").write_text(json.dumps({"iclsweep_format": FORMAT_VERSION + 1}))
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    error = invoke_cli(*command.split(), store).exception
    assert (error.exit_status, "Upgrade iclsweep" in str(error)) == (2, True)
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


@pytest.mark.parametrize("task", RELEASED_TASKS)
@pytest.mark.parametrize("model", ["gpt2", "encoder", "llama"])
def test_complete_config_restores_every_setting_that_format_1_lacks(task, model):
    settings = {"task": "normal_means" if model == "encoder" else task, "model": model}
    cell = Cell.from_config(settings | {"m": 8, "l": 1, "h": 1})
    stored = {key: value for key, value in cell.config.items() if key in cell.identity}
    expected = {key: v for key, v in cell.config.items() if v is not None or key in stored}
    assert complete_config(stored) == expected


def test_load_gives_old_and_new_rows_the_same_settings(store, sweep):
    grid = read_latest_manifest(open_store(store)).grid
    sweep(grid, "lr=1e-3", "optimizer=[sgd, {name: adamw, beta2: 0.9}]")
    counts = orchestrator.load(store, "cells").groupby(["optimizer", "positions"]).size()
    assert counts.to_dict() == {(name, "learned"): 2 for name in ("adam", "adamw", "sgd")}
    for name in ("adam", "adamw"):
        assert len(orchestrator.load(store, "cells", optimizer=name)) == 2
