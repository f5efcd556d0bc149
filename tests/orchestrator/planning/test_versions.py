"""A store notices edits of plug-ins, and never reuses, mixes or overwrites their results."""

import json
import shutil
from unittest import mock

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import orchestrator
from orchestrator.commands.check import check_grid
from orchestrator.errors import UsageError
from orchestrator.grid.expansion import read_grid
from orchestrator.planning.plan import make_plan
from orchestrator.planning.versions import generate_probes, pin_versions
from orchestrator.store.fingerprints import FingerprintIndex
from orchestrator.store.layout import open_store
from tests.support.tables import read_metrics

MODULE = """
from typing import ClassVar
import torch
from torch import nn
from mine_constants import SCALE
from trainables.estimators.base import Estimator
from trainables.metrics.base import Metric
from trainables.models.module import ModuleModel
from trainables.optimizers.base import Optimizer
from trainables.tasks.normal_means import NormalMeans

class Means(NormalMeans):
    between = ("memorization", "mine:Half")
    version = 1

    def draw_functions(self, keys):
        return SCALE * super().draw_functions(keys)  # A comment.

class Half(Estimator):
    version: ClassVar[int] = 1

    def predict(self, problem, prompts, lengths):
        return prompts.x * 0.5

class Net(ModuleModel):
    def build(self, layout):
        return nn.Sequential(nn.Linear(layout.inputs, 4), nn.Tanh(), nn.Linear(4, layout.outputs))

class Descent(Optimizer):
    def update_weights(self, update):
        update.weights.sub_(update.lr * update.gradients)

class Size(Metric):
    def measure(self, model, prompts):
        return model(prompts.tokens).flatten(1).abs().mean(1)
"""
GRID = """
cells: {task: "mine:Means", model: "mine:Net", n: 8, k: [2, 8], epochs: 5,
        optimizer: "mine:Descent"}
evaluate: {samples: 32, metrics: "mine:Size"}
"""
EDITS = {
    "task": ("SCALE = 1", "SCALE = 1.001", 10),
    "loss": ("# A comment.", "\n    def loss(self, p, t): return (p - t).abs().mean(-1)", 10),
    "model": ("Tanh", "Sigmoid", 10),
    "task version": ("    version = 1", "    version = 2", 10),
    "optimizer": ("update.gradients", "update.gradients.sign()", 10),
    "read-out": (
        "update.gradients)",
        "update.gradients); update.split(update.weights).get('2.weight', torch.ones(1)).mul_(0.9)",
        10,
    ),
    "baseline": ("0.5", "0.4", 0),
    "baseline version": ("[int] = 1", "[int] = 2", 0),
    "metric": ("abs().mean(1)", "square().mean(1)", 0),
}


@pytest.fixture
def edit(write_grid):
    """Write the plug-in's two modules, with one replacement."""

    def write_modules(old="", new=""):
        write_grid(MODULE.replace(old, new), "mine.py")
        write_grid("SCALE = 1".replace(old, new), "mine_constants.py")

    write_modules()
    return write_modules


def read_scores(store):
    """Return the set of stored scores, without the columns that name versions."""
    metrics, measurements = read_metrics(store), pd.read_parquet(store / "measurements")
    rows = [*metrics[["k", "distribution", "estimator", "risk"]].to_numpy()]
    return set(map(tuple, [*rows, *measurements[["k", "distribution", "value"]].to_numpy()]))


def count_rows(store):
    return sum(len(pd.read_parquet(store / table)) for table in ("metrics", "measurements"))


def remove_fingerprints(store):
    shutil.rmtree(store / "fingerprints")


@pytest.mark.parametrize(
    ("name", "prepare"),
    [
        *((name, id) for name in EDITS),
        *((n, remove_fingerprints) for n in ("task", "model", "baseline")),
    ],
)
def test_edit_adds_results_of_clean_store_and_retains_old_ones(
    sweep, edit, tmp_path, name, prepare
):
    (old, new, steps), store = EDITS[name], tmp_path / "store"
    grid = [GRID] if prepare is id else [GRID, "optimizer=adam"]
    sweep(*grid)
    before, row_count = read_scores(store), count_rows(store)
    prepare(store)
    edit(old, new)
    assert sweep(*grid).steps == steps
    sweep(*grid, store="fresh")
    assert read_scores(store) == before | read_scores(tmp_path / "fresh")
    assert count_rows(store) > row_count
    columns = ["method", "status", "point", "low", "high"]
    actual, expected = (orchestrator.load(p, "transitions") for p in (store, tmp_path / "fresh"))
    assert len(actual) == len(expected) * (2 if steps else 1)
    assert len(actual[columns].merge(expected[columns]).drop_duplicates()) == len(expected)
    assert sweep(*grid).segments == []
    if prepare is id:
        edit()
        assert sweep(*grid).steps == 0
        assert read_scores(store) == before | read_scores(tmp_path / "fresh")


@pytest.mark.parametrize("prepare", [id, remove_fingerprints])
def test_edit_of_comment_costs_nothing(sweep, edit, tmp_path, prepare):
    grid = GRID, "evaluate.metrics=[]", "optimizer=adam"  # Format 1 has no such plug-ins.
    sweep(*grid)
    prepare(tmp_path / "store")
    edit("A comment", "Another comment")
    assert sweep(*grid).segments == []


def plan_steps(grid_path, store):
    return make_plan(
        pin_versions(read_grid(grid_path), FingerprintIndex(store)).requests, store
    ).steps


def test_edit_that_no_probe_shows_is_noticed(sweep, edit, write_grid, tmp_path, caplog):
    edit("update.lr *", "update.lr * (update.step != 50) *")
    sweep(GRID)
    grid_path, store = write_grid(GRID), open_store(tmp_path / "store")
    edit("update.lr *", "update.lr * (update.step != 51) *")
    assert plan_steps(grid_path, store) == 10
    assert "mine:Descent has changed in mine.Descent.update_weights" in caplog.text
    edit("update.lr *", "update.lr * (update.step != 50) *")
    with mock.patch("orchestrator.store.fingerprints.PYTHON_VERSION", "3.0"):
        assert plan_steps(grid_path, store) == 0
    edit("update.lr *", "(update.step != 50) * update.lr *")
    for path in (tmp_path / "store/fingerprints").glob("*-code.json"):
        path.unlink()
    assert plan_steps(grid_path, store) == 0


def test_optimizer_is_probed_on_smallest_models_only(edit, write_grid):
    grid = read_grid(write_grid(GRID), ["model=gpt2", "m=[1024, 512, 16, 8]"])
    probes = [probe for probe in generate_probes(grid.requests) if probe.uses_model_shapes]
    assert [probe.cell.model.m for probe in probes] == [8, 16, 512]


def test_store_without_code_records_is_reused_and_then_notices_edits(sweep, edit, tmp_path):
    sweep(GRID)
    for path in list((tmp_path / "store/fingerprints").iterdir()):  # As version 0.1 wrote them.
        if path.stem.endswith("-code"):
            path.unlink()
            continue
        entries = json.loads(path.read_text())["1"]
        entries = {k: e for k, e in entries.items() if not e[0].pop("uses_model_shapes")}
        path.write_text(json.dumps({"1": entries}))
    assert sweep(GRID).segments == []
    edit("update.lr *", "update.lr * (update.step != 50) *")
    assert sweep(GRID).steps == 10


def test_versions_are_distinguishable_in_load_and_load_model(sweep, edit, tmp_path):
    sweep(GRID)
    edit("SCALE = 1", "SCALE = 2")
    sweep(GRID, "k=2")
    metrics = orchestrator.load(tmp_path / "store", estimator="model", distribution="prior")
    assert sorted(metrics.task_version) == ["1", "1", "1.1"]
    assert orchestrator.load_model(tmp_path / "store", task_version="1.1").cell.training.k == 2
    with pytest.raises(UsageError, match="another version"):
        orchestrator.load_model(tmp_path / "store", k=2, task_version="1")


def test_load_gives_version_of_rows_whose_config_lacks_it(sweep, edit, tmp_path):
    edit("    version = 1", "    version = 2")
    sweep(GRID)
    path = tmp_path / "store/metrics/part-00000.parquet"
    rows = pq.read_table(path)
    configs = pc.replace_substring(rows["config"], '"task_version": "2", ', "")
    assert configs != rows["config"]
    pq.write_table(rows.set_column(rows.column_names.index("config"), "config", configs), path)
    assert len(orchestrator.load(tmp_path / "store", task_version=2)) == len(rows)
    assert orchestrator.load(tmp_path / "store", task_version=1).empty


def test_edit_of_between_rescores_without_training(sweep, edit, tmp_path):
    sweep(GRID)
    edit('"mine:Half")', '"shrinkage")')
    assert sweep(GRID).steps == 0
    assert set(orchestrator.load(tmp_path / "store", "transitions").between) == {
        "memorization, shrinkage"
    }


def test_repaired_plug_in_replaces_diverged_cells(sweep, edit, tmp_path):
    edit("SCALE = 1", "SCALE = float('nan')")
    sweep(GRID)
    assert len(orchestrator.load(tmp_path / "store", "failures", status="diverged")) == 2
    edit()
    sweep(GRID)
    sweep(GRID, store="fresh")
    assert read_scores(tmp_path / "store") == read_scores(tmp_path / "fresh")


def test_rows_of_removed_baseline_survive_new_scores(sweep, edit, tmp_path):
    sweep(GRID, "task=normal_means", "evaluate.baselines=mine:Half")
    before = read_scores(tmp_path / "store")
    edit("class Half", "class Renamed")
    assert sweep(GRID, "task=normal_means").steps == 0
    assert read_scores(tmp_path / "store") > before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* 0.5", "* 0.5 + next(problem.pool(8), prompts.x).mean()", "set `needs_pool = True`"),
        ("* 0.5", "* (0.5 if problem.k < 1e6 else 0.6)", "set `needs_pool = True`"),
        ("update.gradients)", "update.gradients.mean(0))", "depends on other runs"),
        ("* 0.5", "* torch.rand(())", "nondeterministic"),
        ("super().draw_functions(keys)", "torch.randn(*keys.bits.shape, 8)", "only from `keys`"),
        ("SCALE * s", "keys.bits.shape[0] ** (keys.bits.ndim - 1) * s", r"\(runs, batch\)"),
    ],
)
def test_run_refuses_unsound_plug_in_before_writing(sweep, edit, tmp_path, old, new, message):
    edit(old, new)
    with pytest.raises(UsageError, match=message):
        sweep(GRID)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("name", ["test", "json", "elsewhere"])
@pytest.mark.parametrize("is_indirect", [False, True])
def test_read_grid_names_module_that_hides_plug_in(
    write_grid, tmp_path, monkeypatch, name, is_indirect
):
    (tmp_path / "path").mkdir()
    write_grid(MODULE, "path/elsewhere.py")
    write_grid("", "path/test.py")
    monkeypatch.syspath_prepend(tmp_path / "path")
    write_grid(MODULE, f"{name}.py")
    write_grid(f"from {name} import Means", "outer.py")
    with pytest.raises(UsageError, match=f"{name} has the name of another module"):
        read_grid(write_grid(f"cells: {{task: '{'outer' if is_indirect else name}:Means'}}"))


LAST_TOKEN_TASK = """
from trainables.estimators.base import Estimator
from trainables.tasks.base import Layout, Prompts, Task

class Mean(Task):
    between = ("last:Average", "last:Average")
    layout = property(lambda self: Layout(6, 1, 1))
    lengths = property(lambda self: range(6, 7))

    def draw_functions(self, keys):
        return keys.normal(1)

    def draw_prompts(self, functions, keys):
        mean = functions[..., None]
        return Prompts(functions, mean + keys.normal(6, 1), mean, mean)

    def read(self, outputs):
        return outputs[..., -1:, :]

class Average(Estimator):
    def predict(self, problem, prompts, lengths):
        return prompts.tokens.mean(1, keepdim=True)
"""


def test_check_accepts_task_that_predicts_only_its_last_token(write_grid):
    write_grid(LAST_TOKEN_TASK, "last.py")
    grid = read_grid(write_grid("cells: {task: 'last:Mean', m: 8, l: 1, h: 1, epochs: 1}"))
    assert set(dict(check_grid(grid)).values()) == {None}
