"""Loads a stored cell's trained model, selected by its id or its settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.errors import MissingFileError, UsageError
from orchestrator.store.filters import select_by_settings
from orchestrator.store.fingerprints import FingerprintIndex
from orchestrator.store.integrity import open_results
from orchestrator.store.tables import read_table
from orchestrator.store.tensors import load_snapshot
from trainables.cell import Cell
from trainables.checks.fingerprint import Probe
from trainables.settings import SettingError
from trainables.trained_model import TrainedModel


def load_trained_model(location: str | Path, filters: Mapping[str, Any]) -> TrainedModel:
    """Return the model of the one cell whose `cell_id` or settings match `filters`."""
    store = open_results(location, "cells")
    rows = read_table(store, "cells", ["cell_id", "config"]).to_pylist()
    cells = {
        row["cell_id"]: {"cell_id": row["cell_id"], **json.loads(row["config"])} for row in rows
    }
    try:
        matches = [cells[cell_id] for cell_id in select_by_settings(cells, filters)]
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not matches:
        raise UsageError(f"{store} has no finished cell with {dict(filters)}")
    if len(matches) > 1:
        keys = dict.fromkeys(key for cell in matches for key in cell)
        differing = [key for key in keys if any(c.get(key) != matches[0].get(key) for c in matches)]
        raise UsageError(f"{len(matches)} cells match; choose one by {', '.join(differing)}")
    cell_id = matches[0].pop("cell_id")
    try:
        cell = Cell.from_config(matches[0])
    except SettingError as error:
        raise UsageError(f"{error}. A plug-in's directory must be on PYTHONPATH.") from None
    fingerprints = FingerprintIndex(store)
    probes = (Probe(c, cell) for c in (cell.task, cell.model) if c.is_plug_in)
    is_edited = any(fingerprints.compare_code(p.subject, [p]) is False for p in probes)
    if cell.id != cell_id or is_edited:
        raise UsageError(f"cell {cell_id} was trained by another version of its task or model")
    try:
        weights = load_snapshot(store, cell_id).weights
    except MissingFileError as error:
        remedy = "If the grid has `keep_weights: last`, run it with `keep_weights: all`"
        raise MissingFileError(f"{error}. {remedy}.") from None
    return TrainedModel(cell, weights).requires_grad_(False)
