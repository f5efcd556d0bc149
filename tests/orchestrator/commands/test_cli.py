"""Tests of the `iclsweep` executable that do not start Ray."""

import json
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from orchestrator.cli import app
from orchestrator.store import lease
from tests.support.grids import SMALL_GRID

LIST_IMPORTS_SCRIPT = """
import atexit, sys
atexit.register(lambda: print("imported:", sorted({"torch", "ray"} & set(sys.modules))))
from orchestrator.cli import main
main()
"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", []),
        ("status store --watch", []),
        ("report store", []),
        ("analyze store", []),
        ("plan grid.yaml", ["torch"]),
        ("run grid.yaml --results store", ["torch"]),
    ],
)
def test_command_imports_torch_and_ray_only_if_needed(shell, sweep, command, expected):
    sweep()
    stdout = shell(sys.executable, "-c", LIST_IMPORTS_SCRIPT, *command.split()).stdout
    assert stdout.endswith(f"imported: {expected}\n")


def test_plan_counts_pending_work_and_writes_nothing(shell, sweep, tmp_path):
    sweep()
    before = sorted(tmp_path.rglob("*"))
    command = "iclsweep plan grid.yaml --results store --json --cpus 1 --set epochs=[20,30,50]"
    plan = json.loads(shell(*command.split()).stdout)
    expected = {"cells": 6, "runs": 2, "trials": 1, "cells_done": 2, "steps_to_train": 60}
    assert plan.items() >= expected.items()
    assert sorted(tmp_path.rglob("*")) == before


def test_status_counts_cells_of_latest_sweep(shell, sweep):
    sweep()
    sweep(SMALL_GRID, "k=[4, 8]", stop_after=0)
    status = json.loads(shell("iclsweep", "status", "store", "--json").stdout)
    assert status == {"done": 1, "pending": 1, "diverged": 0, "failed": 0}


def test_status_watch_warns_and_exits_1_on_stale_lease(sweep, tmp_path, monkeypatch, caplog):
    sweep(stop_after=0)
    (tmp_path / "store" / lease.LEASE).write_bytes(lease._build_heartbeat("dead"))
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.0)
    monkeypatch.setattr("orchestrator.commands.status.POLL_SECONDS", 0.01)
    result = CliRunner().invoke(app, ["status", str(tmp_path / "store"), "--watch", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["pending"]) == (1, 2)
    assert "lease is stale" in caplog.text


def test_run_prints_results_when_report_raises(sweep, tmp_path, monkeypatch):
    sweep()
    monkeypatch.setattr("orchestrator.report.page.write_report", lambda _: 1 / 0)
    arguments = ["run", f"{tmp_path}/grid.yaml", f"--results={tmp_path}/store"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert "k*" in result.stdout
    assert "the report was not written" in result.stderr
    assert "ZeroDivisionError" in result.stderr


def test_analyze_rewrites_transitions(shell, sweep, tmp_path):
    sweep()
    before = pd.read_parquet(tmp_path / "store/transitions")
    (tmp_path / "store/transitions/part-00000.parquet").unlink()
    assert "not_learned" in shell("iclsweep", "analyze", "store").stdout
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "store/transitions"), before)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run grid.yaml --set h=3", "use 1, 2 or 4"),
        ("run quickstrat", "did you mean 'quickstart'"),
        ("plan grid.yaml --set m=65536 --set l=1000", "Reduce m, l, batch_size"),
        ("status nowhere", "not a store"),
        ("plan grid.yaml --results grid.yaml", "is a file"),
        ("run grid.yaml --results s3://me:secret@bucket/out", "contains a password"),
    ],
)
def test_usage_error_exits_2_and_creates_no_store(shell, write_grid, tmp_path, command, message):
    write_grid()
    result = shell("iclsweep", *command.split(), status=2)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "secret" not in result.stderr
    assert not (tmp_path / "results").exists()


def test_baselines_stores_predictions_that_run_reuses(shell, sweep, write_grid, tmp_path):
    grid = "cells: {task: linear_regression, d: 3, k: [4, inf], m: [4, 8], l: 1, h: 1, epochs: 1}"
    stdout = shell("iclsweep", "baselines", write_grid(grid), "--results", "store", "--json").stdout
    printed = pd.DataFrame(json.loads(stdout)).astype({"k": float})
    assert not (tmp_path / "store/weights").exists()
    assert "memorization" not in set(printed.query("k > 4").estimator)
    mtimes = {path: path.stat().st_mtime_ns for path in (tmp_path / "store/baselines").iterdir()}

    sweep(grid)
    assert {p: p.stat().st_mtime_ns for p in (tmp_path / "store/baselines").iterdir()} == mtimes
    key = ["task", "k", "seed", "distribution", "estimator", "n_examples"]
    metrics = pd.read_parquet(tmp_path / "store/metrics").query("m == 8 and estimator != 'model'")
    joined = metrics.merge(printed, on=key, validate="1:1")
    assert len(joined) == len(printed) == len(metrics)
    assert joined.risk_x.tolist() == pytest.approx(joined.risk_y.tolist())
    assert "risk at 6" in shell("iclsweep", "baselines", "grid.yaml", "--results", "store").stdout
    stored = pd.read_parquet(tmp_path / "store/baseline_risks")
    stored = stored.merge(printed, on=key, validate="1:1")
    assert len(stored) == len(printed)
    assert stored.risk_x.tolist() == stored.risk_y.tolist()
