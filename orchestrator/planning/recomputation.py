"""Decides whether a plug-in reproduces stored results that have no fingerprint."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from orchestrator.errors import MissingFileError, SweepError
from orchestrator.eval_spec import EvalSpec
from orchestrator.evaluation.baselines import build_test_sets, list_baselines, load_predictions
from orchestrator.grid.expansion import CellRequest
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import BASELINES, get_tensor_path
from orchestrator.store.manifest import SweepManifest, list_sweep_numbers, read_planned_cells
from orchestrator.store.schema import MODEL
from orchestrator.store.tables import read_table
from orchestrator.store.tensors import load_snapshot
from trainables.cell import Cell
from trainables.component import Component
from trainables.estimators.memorization import Memorization
from trainables.evaluation import Baseline, ModelBatch

_MAX_REQUESTS, _SAMPLES = 8, range(8)
_TOLERANCE: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


def _generate_versions(value: Any, component: Component) -> Iterator[str]:
    """Yield the versions of `component` in a stored identity or evaluation spec."""
    if isinstance(value, str) and value.startswith(f"{component.name} v"):
        yield value.rpartition(" v")[2]
    elif value == component.name:
        yield "1"
    elif isinstance(value, dict):
        if value.get("name") == component.name:
            yield str(value.get("version", 1))
            return
        for item in value.values():
            yield from _generate_versions(item, component)


def list_stored_versions(store: Store, component: Component) -> set[str]:
    """Return the edits of the component's current `version` that any sweep has used."""
    columns = ("cells", "identity"), ("cells", "scoring"), ("failures", "identity")
    texts = {text for t, c in columns for text in read_table(store, t, [c])[c].to_pylist()}
    for number in list_sweep_numbers(store):
        texts |= {row["identity"] for row in read_planned_cells(store, SweepManifest(number))}
    values = (json.loads(text) for text in texts if json.dumps(component.name)[:-1] in text)
    versions = {version for value in values for version in _generate_versions(value, component)}
    return {version for version in versions if version.partition(".")[0] == str(component.version)}


def reproduces_results(
    store: Store, component: Component, requests: Sequence[CellRequest]
) -> bool | None:
    """Recompute a sample of the results that depend on `component`. None means there are none.

    The sample is from the store's cells, and from the baselines that `requests` would reuse.
    """
    groups = _generate_stored_requests(store, component), iter(requests)
    verdicts: list[bool] = []
    for group in groups:
        checks = (
            list(_recompute_request(store, component, request))
            for request in _select_distinct(group)
        )
        verdicts += itertools.chain(*itertools.islice(filter(None, checks), _MAX_REQUESTS))
    return all(verdicts) if verdicts else None


def _select_distinct(requests: Iterator[CellRequest]) -> list[CellRequest]:
    """Return one request per task, model, spec and k, with those that differ only in k last."""
    by_shape: dict[object, dict[float, CellRequest]] = {}
    for r in requests:
        by_shape.setdefault((r.cell.task, r.cell.model, r.eval_spec), {})[r.cell.training.k] = r
    rounds = itertools.zip_longest(*(by_k.values() for by_k in by_shape.values()))
    return list(filter(None, itertools.chain(*rounds)))


def _generate_stored_requests(store: Store, component: Component) -> Iterator[CellRequest]:
    for row in read_table(store, "cells", ["cell_id", "config", "scoring"]).to_pylist():
        if json.dumps(component.name) in row["config"] + row["scoring"]:
            with suppress(ValueError):  # A plug-in or one of its settings no longer exists.
                cell = Cell.from_config(json.loads(row["config"]))
                request = CellRequest(cell, EvalSpec.parse(row["scoring"]))
                list_baselines([request])
                if cell.id == row["cell_id"]:
                    yield request


def _is_same_code(first: Component, second: Component) -> bool:
    return (type(first), first.full_version) == (type(second), second.full_version)


def _recompute_request(store: Store, component: Component, request: CellRequest) -> Iterator[bool]:
    is_task = _is_same_code(request.cell.task, component)
    try:
        for baseline in list_baselines([request]):
            estimator = baseline.estimator
            is_evidence = _is_same_code(estimator, component) or (
                is_task and not estimator.is_plug_in
            )
            if is_evidence and store.exists(get_tensor_path(BASELINES, baseline.id)):
                yield _reproduces_predictions(store, baseline)
        if is_task or _is_same_code(request.cell.model, component):
            yield from _recompute_risks(store, request)
    except MissingFileError:
        return
    except SweepError:
        raise
    except Exception:  # For example, the stored weights do not fit the edited model.
        yield False


def _reproduces_predictions(store: Store, baseline: Baseline) -> bool:
    stored = load_predictions(store, baseline)[: len(_SAMPLES)]
    actual = baseline.predict(_SAMPLES[: len(stored)])
    if isinstance(baseline.estimator, Memorization):  # Version 0.1 stored NaN if no member fits.
        actual = actual.where(~stored.isnan(), stored)
    return torch.allclose(actual, stored, **_TOLERANCE)


def _recompute_risks(store: Store, request: CellRequest) -> Iterator[bool]:
    cell = request.cell
    models = ModelBatch([cell], [load_snapshot(store, cell.id).weights], "cpu")
    filters = {"cell_id": cell.id, "estimator": MODEL, "samples": request.eval_spec.samples}
    rows = read_table(store, "metrics", ["distribution", "n_examples", "risk"], filters).to_pylist()
    stored = {(row["distribution"], row["n_examples"]): row["risk"] for row in rows}
    for test, _ in build_test_sets(request):
        risks = test.compute_losses(*(values[0] for values in models.predict([test]).wait())).mean(
            0
        )
        for n, risk in zip(test.lengths, risks, strict=True):
            if (expected := stored.get((test.distribution, n))) is not None:
                yield torch.allclose(risk, risk.new_tensor(expected), **_TOLERANCE)
