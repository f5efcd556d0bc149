"""Derives the analysis tables from all of a store's scores, for `iclsweep analyze` and reports."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from orchestrator.analysis.batch_crossings import build_batch_crossing_rows
from orchestrator.analysis.curves import find_curves
from orchestrator.analysis.inputs import AnalysisInputs, AnalysisOptions, Row
from orchestrator.analysis.nearest_steps import build_nearest_step_rows
from orchestrator.analysis.notes import format_note
from orchestrator.analysis.regimes import build_cell_tables
from orchestrator.analysis.scaling import build_scaling_rows
from orchestrator.analysis.transitions import TransitionEstimate, estimate_curve
from orchestrator.errors import UsageError
from orchestrator.eval_spec import EvalSpec
from orchestrator.grid.transitions import split_option_lists, validate_transition_options
from orchestrator.store.analysis_schema import DERIVED_TABLES
from orchestrator.store.filesystem import Store
from orchestrator.store.schema import SETTING_COLUMNS
from orchestrator.store.tables import overwrite_table, read_table
from trainables.settings import SettingError

_METADATA_KEY = b"iclsweep_analysis"


def analyze_store(store: Store, overrides: Mapping[str, Any] = {}) -> None:
    """Overwrite the derived tables, using the latest grid's `transitions` with `overrides`."""
    inputs = AnalysisInputs.read(store)
    if overrides:
        _validate_overrides(inputs, overrides)
        inputs = replace(inputs, options=replace(inputs.options, **split_option_lists(overrides)))
    metadata = {"options": asdict(inputs.options), "fingerprint": inputs.compute_fingerprint()}
    for name, table in derive_tables(inputs).items():
        table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})
        overwrite_table(store, name, table)


def _find_current_options(
    inputs: AnalysisInputs, tables: Iterable[pa.Table]
) -> AnalysisOptions | None:
    """Return the options that `tables` were derived with, unless they are stale."""
    # Format 1 tables have no metadata, and an interrupted `analyze` leaves inconsistent metadata.
    text, *others = {(table.schema.metadata or {}).get(_METADATA_KEY) for table in tables}
    if not text or others or json.loads(text)["fingerprint"] != inputs.compute_fingerprint():
        return None
    return AnalysisOptions(**json.loads(text)["options"])


def read_current_inputs(store: Store) -> AnalysisInputs:
    """Return the inputs, with the options of the last `analyze` unless its tables are stale."""
    inputs = AnalysisInputs.read(store)
    options = _find_current_options(inputs, [read_table(store, "transitions")])
    return replace(inputs, options=options or inputs.options)


def load_analysis(store: Store) -> tuple[AnalysisInputs, dict[str, pa.Table]]:
    """Return the inputs and the derived tables, and write nothing.

    The stored tables and their options are reused if the fingerprint of the inputs is unchanged.
    """
    inputs = AnalysisInputs.read(store)
    stored = {name: read_table(store, name) for name in DERIVED_TABLES}
    if options := _find_current_options(inputs, stored.values()):
        return replace(inputs, options=options), stored
    return inputs, derive_tables(inputs)


def derive_tables(inputs: AnalysisInputs) -> dict[str, pa.Table]:
    """Analyse the axes of `inputs.options`, and the grid's other axes with the grid's options."""
    grid_inputs = replace(inputs, options=AnalysisOptions(**inputs.grid_options))
    inputs_by_axis = dict.fromkeys(grid_inputs.options.axes, grid_inputs)
    inputs_by_axis |= dict.fromkeys(inputs.options.axes, inputs)
    rows: dict[str, list[Row]] = defaultdict(list)
    for axis, axis_inputs in inputs_by_axis.items():
        curves, estimates = find_curves(axis_inputs, axis), []
        for curve in curves:
            estimates += (by_method := list(estimate_curve(axis_inputs, curve)))
            for estimate in by_method:
                note = format_note(axis_inputs, estimate, by_method)
                rows["transitions"].append(_build_transition_row(estimate, note))
                rows["crossings"] += _build_crossing_rows(estimate)
        if axis == "k":
            rows["scaling"] += build_scaling_rows(estimates)
            rows["batch_crossings"] += build_batch_crossing_rows(axis_inputs, curves)
        elif axis == "epochs":
            rows["nearest_steps"] += build_nearest_step_rows(axis_inputs, curves)
    tables = {name: _build_table(name, rows[name]) for name in DERIVED_TABLES}
    for name, table in (tables | build_cell_tables(inputs)).items():
        columns = ("factor", "axis", *SETTING_COLUMNS, "seed")
        tables[name] = table.sort_by([(c, "ascending") for c in columns if c in table.schema.names])
    return tables


def _validate_overrides(inputs: AnalysisInputs, overrides: Mapping[str, Any]) -> None:
    """Raise `UsageError` for an invalid option, which would otherwise produce empty tables."""
    specs = list(map(EvalSpec.parse, {row["scoring"] for row in inputs.cells}))
    configs = [json.loads(row["config"]) for row in inputs.cells]
    try:
        validate_transition_options(overrides, configs, specs)
    except SettingError as error:
        option = {"extra_estimators": "among"}.get(name := str(error.path[0]), name)
        raise UsageError(f"--{option.replace('_', '-')}: {error.cause}") from None


def _build_table(name: str, rows: Iterable[Row]) -> pa.Table:
    typed_rows = [row | {"k": float(row["k"])} if "k" in row else row for row in rows]
    return pa.Table.from_pylist(typed_rows, schema=DERIVED_TABLES[name])


def _build_transition_row(estimate: TransitionEstimate, note: str) -> Row:
    curve = estimate.curve
    return {
        **{column: curve.config[column] for column in SETTING_COLUMNS if column in curve.config},
        "curve_id": curve.id,
        "config": json.dumps(curve.config),
        "axis": curve.axis,
        "method": estimate.method,
        "primary": estimate.is_primary,
        "distribution": estimate.distribution,
        "n_examples": estimate.lengths[0] if len(estimate.lengths) == 1 else None,
        "lengths": estimate.lengths,
        "between": ", ".join(curve.between),
        "left_out": estimate.count_omitted_cells().total(),
        "note": note,
        **estimate.transition.to_row(),
    }


def _build_crossing_rows(estimate: TransitionEstimate) -> list[Row]:
    key = {"curve_id": estimate.curve.id, "method": estimate.method}
    seeds = estimate.transition.seeds | estimate.transition.failed_seeds
    return [key | seed._asdict() | crossing.to_row() for seed, crossing in seeds.items()]
