import json
import math
from collections import UserDict, UserList, deque
from importlib.metadata import version

import nbformat
import numpy as np
import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli import app
from orchestrator.errors import SweepError, UsageError
from orchestrator.execution import runner
from tests.support.environments import ROOT
from tests.support.tables import assert_same_run
from trainables.tasks.normal_means import NormalMeans

CELLS = {"task": "normal_means", "k": [2, 4], "m": 4, "l": 1, "h": 1, "epochs": 20}


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr("orchestrator.report.page.write_report", lambda _: "")


def test_mapping_gives_same_store_and_plan_as_file(sweep, tmp_path, without_report):
    sweep()
    cells = CELLS | {"task": NormalMeans, "k": np.array([2, 4]), "seed": range(1), "epochs": 9}
    store = orchestrator.run({"cells": cells}, tmp_path / "python", {"epochs": 20}, debug=True)
    assert_same_run(store, tmp_path / "store")
    plan = orchestrator.plan({"cells": CELLS}, store, {"k": (2, math.inf)}, cpus=1)
    arguments = [f"{tmp_path}/grid.yaml", f"--results={store}", "--set=k=[2,inf]", "--cpus=1"]
    assert plan == json.loads(CliRunner().invoke(app, ["plan", *arguments, "--json"]).stdout)
    assert (plan["cells_done"], plan["steps_to_train"]) == (1, 20)
    assert set(orchestrator.analyze(store, axis="epochs").axis) == {"k", "epochs"}


def test_any_sequence_is_a_list_and_any_mapping_a_mapping(tmp_path, without_report):
    """As with OmegaConf's containers, which subclass neither `list` nor `dict`."""
    grid = UserDict(cells=UserDict(CELLS, k=UserList([2, 4])), variants=deque([UserDict(seed=0)]))
    optimizer = UserDict(name="sgd", momentum=0.5)
    store = orchestrator.run(grid, tmp_path, UserDict(optimizer=UserList([optimizer])), debug=True)
    cells = orchestrator.load(store, "cells", k=UserList([2, 8]), optimizer=deque([optimizer]))
    assert cells.k.tolist() == [2]
    between = deque(["memorization", "shrinkage"])
    transitions = orchestrator.analyze(store, axis=UserList(["epochs"]), between=between)
    assert set(transitions.axis) == {"k", "epochs"}


def test_debug_run_propagates_exception_and_releases_store(tmp_path, monkeypatch, without_report):
    with monkeypatch.context() as patch:
        patch.setattr(runner.Pack, "train_chunk", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError) as error:
            orchestrator.run({"cells": CELLS}, tmp_path, debug=True)
    assert "_train" in [entry.name for entry in error.traceback]
    assert (
        len(orchestrator.load(orchestrator.run({"cells": CELLS}, tmp_path, debug=True), "cells"))
        == 2
    )


def test_interrupted_run_raises(tmp_path, monkeypatch, without_report):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.Pack, "train_chunk", interrupt)
    with pytest.raises(SweepError, match="unfinished: 0 done, 2 pending"):
        orchestrator.run({"cells": CELLS}, tmp_path, debug=True)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ({"h": 3}, {}, "cells.h: 3 heads do not divide"),
        ({"k": {1, 2}}, {}, "is not a number, string, list"),
        ({}, {"results": ""}, "location is empty"),
        ({}, {"cpus": 0}, "cpus must be an integer of at least 1, got 0"),
    ],
)
def test_plan_names_invalid_argument(cells, options, message):
    with pytest.raises(UsageError, match=message):
        orchestrator.plan({"cells": CELLS | cells}, **options)


def test_version_is_the_same_everywhere(sweep, tmp_path):
    expected = orchestrator.__version__
    sweep()
    manifest = json.loads((tmp_path / "store/sweeps/000001.json").read_text())
    assert CliRunner().invoke(app, ["--version"]).stdout == f"iclsweep {expected}\n"
    assert version("iclsweep") == manifest["versions"]["iclsweep"] == expected
    assert f"\nversion: {expected}\n" in (ROOT / "CITATION.cff").read_text()
    assert (ROOT / "CHANGELOG.md").read_text().split("## ")[1].startswith(expected)


@pytest.mark.ray
@pytest.mark.slow
def test_example_notebook_runs_two_sweeps_in_one_kernel(shell, tmp_path):
    (path := tmp_path / "sweep.ipynb").write_bytes((ROOT / "examples/sweep.ipynb").read_bytes())
    shell("jupyter-execute", "--inplace", "--timeout=300", path)
    outputs = [o for cell in nbformat.read(path, 4).cells for o in cell.get("outputs", ())]
    assert "16,800 steps to train" in str(outputs)
    assert any("image/png" in output.get("data", ()) for output in outputs)
    transitions = orchestrator.load(tmp_path / "results/notebook", "transitions", primary=True)
    assert transitions.set_index("epochs").status[1200] == "ok"
