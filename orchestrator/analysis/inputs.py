"""Reads the inputs of the analysis from a store."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.pairs import Pairs
from orchestrator.eval_spec import EvalSpec
from orchestrator.store.filesystem import Store
from orchestrator.store.manifest import read_latest_manifest, read_planned_cells
from orchestrator.store.tables import read_table
from trainables.settings import VALIDATION, compute_digest

Row = dict[str, Any]

ANALYSIS_VERSION = 3
"""Increment it when the derived tables change for the same inputs, so that none is reused."""


@dataclass(frozen=True)
class AnalysisOptions:
    """A grid's `transitions` section, with names normalised to their stored form.

    The field names are JSON keys in `sweeps/*.json` and in table metadata: do not rename them.
    """

    axis: str = "k"
    distribution: str | None = None
    n_examples: int | str | None = None
    between: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    searched: Sequence[str] = ()
    """Settings that a search chose for the latest sweep's cells."""
    extra_axes: Sequence[str] = ()
    extra_estimators: Sequence[str] = ()
    """The items of `axis` after the first, and of `between` after the second."""
    target_ratio: float | None = None
    """That of `refine`, if it decided the latest sweep's numbers of seeds."""

    @property
    def axes(self) -> list[str]:
        return [self.axis, *self.extra_axes]


@dataclass(frozen=True)
class AnalysisInputs:
    options: AnalysisOptions
    cells: list[Row]
    unscored_cells: list[Row]
    """Each row has a `status`: diverged, failed or missing."""
    requested_specs: Mapping[str, EvalSpec]
    """What the latest sweep requested for each of its cells, except a search's unchosen trials."""
    pairs: Pairs
    grid_options: Mapping[str, Any]
    """The `transitions` section of the latest sweep."""

    def get_eval_spec(self, row: Row) -> EvalSpec:
        """Return a cell's stored spec, without lengths and baselines that are not requested."""
        labels = (*(self.options.between or ()), *self.options.extra_estimators)
        requested = self.requested_specs.get(row["cell_id"])
        return _narrow_spec(EvalSpec.parse(row["scoring"]), requested, labels)

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with the analysis, the scores and the latest sweep."""
        scored = sorted((row["cell_id"], row["scoring"], row["sweep"] or 0) for row in self.cells)
        unscored = sorted((row["cell_id"], row["status"]) for row in self.unscored_cells)
        digests = {spec: compute_digest(spec.text) for spec in set(self.requested_specs.values())}
        requested = sorted((cell, digests[spec]) for cell, spec in self.requested_specs.items())
        return compute_digest([ANALYSIS_VERSION, scored, unscored, requested, self.grid_options])

    @staticmethod
    def read(store: Store) -> "AnalysisInputs":
        manifest, base_columns = read_latest_manifest(store), ["cell_id", "config", "identity"]
        columns = [*base_columns, "scoring", "sweep", "method", "memorising", "generalising"]
        # Read `cells` first: a cell's pairs are written before it, so only deleted ones are absent.
        cells = read_table(store, "cells", columns).to_pylist()
        pairs = Pairs(read_table(store, "pairs"))
        planned = read_planned_cells(store, manifest)
        unscored = {row["cell_id"]: row | {"status": "missing"} for row in planned}
        for row in read_table(store, "failures", [*base_columns, "status"]).to_pylist():
            unscored[row["cell_id"]] = row
        for row in cells:
            unscored[row["cell_id"]] = row | {"status": "missing"}
        cells = [unscored.pop(row["cell_id"]) for row in cells if row["cell_id"] in pairs]
        requested = {
            cell_id: spec
            for text, cell_ids in manifest.cells.items()
            if not is_validation_only(spec := EvalSpec.parse(text))
            for cell_id in cell_ids
        }
        for row in cells:
            if row["cell_id"] in requested:
                for column in ("memorising", "generalising"):
                    row[column] = _find_requested_version(row[column], requested[row["cell_id"]])
        options = AnalysisOptions(**manifest.transitions)
        return AnalysisInputs(
            options, cells, list(unscored.values()), requested, pairs, manifest.transitions
        )


def is_validation_only(spec: EvalSpec) -> bool:
    """Return whether `spec` is that of a search trial that was not chosen."""
    return spec.lengths.keys() == {VALIDATION}


@functools.cache
def _narrow_spec(stored: EvalSpec, requested: EvalSpec | None, labels: tuple[str, ...]) -> EvalSpec:
    if requested is None:
        return stored
    lengths, baselines = dict(stored.lengths), dict(stored.baselines)
    for name, requested_lengths in requested.lengths.items():
        if set(requested_lengths) <= set(lengths.get(name, ())):
            lengths[name], retained = requested_lengths, {*requested.baselines[name], *labels}
            baselines[name] = {k: v for k, v in baselines[name].items() if k in retained}
    return stored.with_fields(lengths=lengths, baselines=baselines)


@functools.cache
def _find_requested_version(label: str, requested: EvalSpec) -> str:
    """Return the label of the requested version of a plug-in baseline, or else `label`.

    A cell records the version of its last evaluation, which an undone edit does not repeat.
    """
    name, specs = label.partition("(")[0], requested.baselines.values()
    versions = {
        key
        for group in specs
        for key, entry in group.items()
        if entry["spec"]["name"] == name and entry["spec"].keys() <= {"name", "version"}
    }
    return label if any(label in group for group in specs) else min(versions, default=label)
