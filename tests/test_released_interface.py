"""Freezes the public and stored names against `stores/interface.json`, from the first release.

Names may be added. No recorded name, id or random draw may change.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest
import safetensors
import torch
import typer

import orchestrator
from orchestrator.cli import app
from orchestrator.grid import config
from orchestrator.grid.expansion import read_grid
from orchestrator.grid.source import SHIPPED_GRIDS
from orchestrator.store.schema import TABLES
from trainables.cell import Cell
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet
from trainables.keys import Keys
from trainables.models.base import Model
from trainables.settings import Settings, compute_digest
from trainables.tasks.base import Task
from trainables.training_settings import EarlyStopping, Training

RELEASED = json.loads((Path(__file__).parent / "stores/interface.json").read_text())
DOCUMENTED_NAMES = {
    "trainables.tasks.base:Task": "version layout draw_functions draw_prompts draw_shifted between "
    "read explain during loss defaults method normaliser shifts lengths select predict samples "
    "needs_causal_model training_only predicts_its_function curriculum_end lengths_under",
    "trainables.tasks.base:Layout": "length inputs outputs stride",
    "trainables.tasks.base:Prompts": "functions tokens labels targets",
    "trainables.tasks.regression:Regression": "evaluate scaled tokens",
    "trainables.estimators.base:Estimator": "predict task_type needs_pool sees_the_truth version "
    "search_space is_slow applies_to",
    "trainables.models.base:Model": "shapes initial_weights forward version causal packs",
    "trainables.models.module:ModuleModel": "build",
    "trainables.keys:Keys": "bits from_seeds fork at numbered uniform normal integers",
    "trainables.problem:Problem": "task k seed pool test_prompts",
    "trainables.cell:Cell": "task model problem",
    "trainables.settings:Size": "",
}
STORED_GRID = """
cells: {task: normal_means, n: 4, k: 2, m: 4, l: 1, h: 1, epochs: 3, early_stopping: {every: 2}}
evaluate: {samples: 16}
"""


def list_cli_parameters():
    commands = typer.main.get_command(app).commands
    return {
        name: [p.opts[0] if p.param_type_name == "option" else "positional" for p in command.params]
        for name, command in commands.items()
    }


def list_function_parameters():
    functions = orchestrator.load, orchestrator.figures, orchestrator.load_model
    return {f.__name__: list(inspect.signature(f).parameters) for f in functions}


def list_grid_keys():
    sections = [c for c in vars(config).values() if isinstance(c, type) and issubclass(c, Settings)]
    classes = {"sections": sections, "training": [Training, EarlyStopping]}
    for base in (Task, Model, Estimator):
        classes |= {f"{base.kind} {name}": [cls] for name, cls in base.built_in().items()}
    return {
        name: sorted({key for cls in group for key in cls.model_fields})
        for name, group in classes.items()
    }


def list_columns():
    return {table: [f"{f.name}: {f.type}" for f in schema] for table, schema in TABLES.items()}


def list_ids():
    ids = {}
    for name in sorted(path.stem for path in SHIPPED_GRIDS.glob("*.yaml")):
        cells = [request.cell for request in read_grid(name).requests]
        test_set = TestSet(cells[0].problem, "train", 16, (1,))
        baseline = Baseline(Estimator.from_spec("zero"), test_set)
        ids[name] = [cells[0].id, compute_digest(sorted(cell.id for cell in cells)), baseline.id]
    return ids


def list_stored_keys(store):
    keys = {}
    for directory in ("weights", "states", "baselines"):
        with safetensors.safe_open(min((store / directory).iterdir()), "pt") as file:
            keys[directory] = sorted(file.keys())
    manifest = json.loads((store / "sweeps/000001.json").read_text())
    eval_spec = json.loads(orchestrator.load(store, "cells").scoring[0])
    return keys | {
        "root": sorted(path.name for path in store.iterdir()),
        "manifest": sorted(manifest),
        "manifest transitions": sorted(manifest["transitions"]),
        "scoring": sorted([*eval_spec, *eval_spec["baselines"]["train"]["shrinkage"]]),
    }


def compute_first_draws():
    draws = {}
    for name in Task.built_in():
        cell = Cell.from_config({"task": name, "k": 3, "seed": 5, "m": 4, "l": 1, "h": 1})
        for distribution in ("train", "prior", "validation"):
            prompts = cell.problem.test_prompts(distribution, range(2))
            values = torch.cat([prompts.tokens.flatten()[:2], prompts.labels.flatten()[-2:]])
            draws[f"{name} {distribution}"] = values.tolist()
        keys = Keys.from_seeds([5]).fork("weights")
        weights = cell.model.initial_weights(cell.task.layout, keys)
        draws[f"{name} weights"] = [float(weights[n].flatten()[0]) for n in sorted(weights)]
    return draws


def assert_includes(actual, expected):
    for name, values in expected.items():
        assert [value for value in actual[name] if value in values] == values, name


@pytest.mark.parametrize(("path", "members"), DOCUMENTED_NAMES.items())
def test_documented_names_exist(path, members):
    module, _, name = path.partition(":")
    value = getattr(importlib.import_module(module), name)
    declared = {*dir(value), *getattr(value, "__annotations__", ())}
    if dataclasses.is_dataclass(value):
        declared |= {field.name for field in dataclasses.fields(value)}
    assert set(members.split()) <= declared


@pytest.mark.parametrize(
    "list_names",
    [list_cli_parameters, list_function_parameters, list_grid_keys, list_columns, list_ids],
)
def test_released_names_and_ids_are_unchanged(list_names):
    assert_includes(list_names(), RELEASED[list_names.__name__])


def test_stored_keys_are_unchanged(sweep, tmp_path):
    sweep(STORED_GRID)
    assert_includes(list_stored_keys(tmp_path / "store"), RELEASED["list_stored_keys"])


def test_first_draws_are_unchanged():
    draws = compute_first_draws()
    for name, expected in RELEASED["compute_first_draws"].items():
        assert draws[name] == pytest.approx(expected, rel=1e-4, abs=1e-6), name
