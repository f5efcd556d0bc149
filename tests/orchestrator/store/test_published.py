"""The stores in `results/published/` are readable, complete, and match their grids."""

import shutil

import pytest

import orchestrator
from orchestrator.grid.expansion import read_grid
from orchestrator.planning.plan import make_plan
from orchestrator.report.page import write_report
from orchestrator.store.layout import open_store
from tests.support.environments import ROOT
from tests.support.tables import read_metrics

PUBLISHED = ROOT / "results/published"


@pytest.mark.parametrize("name", sorted(path.parent.name for path in PUBLISHED.glob("*/sweeps")))
def test_published_cells_need_no_retraining(name):
    requests, stored = read_grid(name).requests, set(read_metrics(PUBLISHED / name).cell_id)
    plan = make_plan(requests, open_store(PUBLISHED / name))
    missing = {request.cell.id for request in plan.requests}
    assert stored
    assert stored == {request.cell.id for request in requests} - missing


def test_published_baselines_match_their_grid():
    expected = {
        (request.cell.task.name, request.cell.training.k, label, n)
        for request in read_grid("all-baselines").requests
        for label in request.eval_spec.baselines["prior"]
        for n in request.eval_spec.lengths["prior"]
    }
    stored = orchestrator.load(PUBLISHED / "all-baselines", "baseline_risks").dropna(subset="risk")
    assert set(stored.set_index(["task", "k", "estimator", "n_examples"]).index) == expected


def test_report_builds_from_published_store(tmp_path):
    store = shutil.copytree(PUBLISHED / "capacity", tmp_path / "store")
    write_report(open_store(store))
    figures = {path.stem for path in store.glob("figures/*.pdf")}
    assert {"phase-diagram", "risk-by-k", "scaling"} <= figures
