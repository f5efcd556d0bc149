"""Runs every shipped grid end to end, at a reduced size."""

import pytest

from orchestrator.grid.expansion import read_grid
from orchestrator.grid.source import SHIPPED_GRIDS
from orchestrator.store.index import SweepStatus
from orchestrator.store.layout import open_store
from tests.support.tables import read_metrics

MODEL = ["m=8", "l=1", "h=2"]
PRESET = ["size=null", *MODEL]
ONE_POOL = ["k=4", *MODEL]
SMALL_OVERRIDES = {
    "quickstart": ["k=[1, 2]"],
    "capacity": ["k=[1, 2]", "m=8"],
    "regression-quickstart": ["k=[2, 4]"],
    "markov": [],
    "variable-noise": MODEL,
    "projections": MODEL,
    "refine": [*MODEL, "refine.rounds=1"],
    "tree-depth": MODEL,
    "function-classes": [*PRESET, "d=3", "points=4"],
    "shifts": [*PRESET, "d=4"],
    "capacity-by-dimension": [*PRESET, "d=[4, 6]"],
    "seeds": [*PRESET, "d=4"],
    "curriculum": [*PRESET, "d=6"],
    "training-data": [*PRESET, "d=4", "k=[100, inf]"],
    "task-diversity": [*MODEL, "k=[1, 1024]"],
    "all-baselines": [*MODEL, "d=3", "points=4", "evaluate.n_examples=3"],
    "tiny-linear": [*PRESET, "d=6"],
    "tiny-classes": [*PRESET, "d=3", "points=4", "evaluate.n_examples=3"],
    "tiny-task-diversity": [*MODEL, "k=[2, 4]"],
    "tiny-width": ["k=4"],
    "norm-bias": ["k=[1, 2]", "m=8"],
    "urns": ["k=2"],
    "diversity-threshold": [*ONE_POOL, "batch_size=4", "evaluate.n_examples=3"],
    "tiny-diversity-threshold": ["k=4"],
    "transient-ridge": [*ONE_POOL, "batch_size=4"],
    "tiny-transient-ridge": ["k=[2, inf]"],
    "mixture-map": [*ONE_POOL, "evaluate.n_examples=3"],
    "tiny-mixture-map": ["k=4"],
    "markov-mixtures": [*ONE_POOL, "length=11", "evaluate.n_examples=10"],
    "tiny-markov-mixtures": ["k=4"],
    "burstiness": [*ONE_POOL, "batch_size=4", "noise=0.1", "zipf_exponent=1"],
    "tiny-burstiness": ["k=4", "burstiness=2"],
    "gradient-step": ["batch_size=4"],
    "tiny-gradient-step": [],
    "asymptotic-error": [*ONE_POOL, "d=3", "points=4", "prompts=50"],
    "tiny-asymptotic-error": ["k=4", "d=3", "points=4", "input_scale=1", "prompts=50"],
    "mlp-regression": ONE_POOL,
    "tiny-mlp-regression": ["k=4"],
}


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED_GRIDS.glob("*.yaml")))
def test_shipped_grid_completes_and_writes_all_metrics(name, sweep, tmp_path):
    read_grid(name)  # Adds the directory of its plug-ins to sys.path.
    overrides = [*SMALL_OVERRIDES[name], "epochs=2", "seed=0", "evaluate.samples=4"]
    plan = sweep((SHIPPED_GRIDS / f"{name}.yaml").read_text(), *overrides)
    sweep_status = SweepStatus.read(open_store(tmp_path / "store"))
    assert sweep_status.counts["done"] == len(plan.requests), sweep_status.causes
    metrics = read_metrics(tmp_path / "store")
    assert metrics.risk.notna().all()
    for request in plan.requests:
        lengths, baselines = request.eval_spec.lengths, request.eval_spec.baselines
        expected = sum(len(lengths[d]) * (1 + len(baselines[d])) for d in lengths)
        assert (metrics.cell_id == request.cell.id).sum() == expected
