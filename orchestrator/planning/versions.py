"""Gives each plug-in of a grid the version under which a store holds results of its code."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.eval_spec import EvalSpec
from orchestrator.grid.evaluation import build_baseline_entry
from orchestrator.grid.expansion import CellRequest, Grid
from orchestrator.grid.module_changes import require_model_unchanged
from orchestrator.grid.search import list_test_values
from orchestrator.planning.recomputation import list_stored_versions, reproduces_results
from orchestrator.store.fingerprints import FingerprintIndex
from trainables.cell import Cell
from trainables.checks.fingerprint import Probe
from trainables.component import Component, SpecComponent
from trainables.estimators.base import Estimator
from trainables.metrics.base import Metric
from trainables.models.module import ModuleModel

_KINDS = ("task", "model", "optimizer", "estimator", "metric")
"""A plug-in's outputs depend only on components of earlier kinds."""
_MAX_PROBED_PARAMETERS = 2**18

log = logging.getLogger(__name__)


def list_plug_ins(grid: Grid) -> list[Component]:
    """Return one component of each plug-in class of the grid, in the order of `_KINDS`."""
    # Cells share these objects, whose addresses are faster to compare than their settings.
    components = {
        id(component): component
        for cell in [request.cell for request in grid.requests]
        for component in (cell.task, cell.model, cell.training.optimizer)
    }
    specs = {id(request.eval_spec): request.eval_spec for request in grid.requests}.values()
    scorers = (scorer for spec in specs for scorer in _list_plug_in_scorers(spec))
    searched = (estimator for estimator, _ in grid.search.baselines)
    by_class = {type(c): c for c in (*components.values(), *scorers, *searched)}
    return [c for kind in _KINDS for c in by_class.values() if c.kind == kind and c.is_plug_in]


def pin_versions(grid: Grid, index: FingerprintIndex) -> Grid:
    """Return `grid` with each plug-in's full version. New fingerprints are added to `index`."""
    plug_ins = list_plug_ins(grid)
    for plug_in in plug_ins:  # Before a probe runs any code, and so fills its caches.
        code = index.current.get_code(plug_in)
        if isinstance(plug_in, ModuleModel):
            require_model_unchanged(plug_in, code)
    for kind in dict.fromkeys(plug_in.kind for plug_in in plug_ins):
        probes_by_name: dict[str, dict[str, Probe]] = defaultdict(dict)
        for probe in generate_probes(grid.requests, _list_searched_estimators(grid)):
            if probe.subject.kind == kind:
                probes_by_name[probe.subject.name][probe.key] = probe
        for probes in probes_by_name.values():
            pinned = _select_version(grid, index, list(probes.values()))
            index.add_probes(pinned, probes.values())
            grid = _apply_version(grid, pinned)
    return grid


def _list_searched_estimators(grid: Grid) -> list[Estimator]:
    return [
        Estimator.from_spec(estimator.spec | {key: value})
        for estimator, space in grid.search.baselines
        for key, values in space.items()
        for value in list_test_values(values)
    ]


def generate_probes(
    requests: Iterable[CellRequest], searched: Sequence[Estimator] = ()
) -> Iterator[Probe]:
    """Yield the uses of plug-ins by `requests` and by a search, with repetitions."""
    uses = {
        (r.cell.task, r.cell.model, r.cell.optimizer, r.cell.training.k, r.eval_spec): r
        for r in requests
    }
    list_scorers = functools.cache(_list_plug_in_scorers)
    for request in uses.values():
        cell, spec = request.cell, request.eval_spec
        applicable = (estimator for estimator in searched if estimator.applies_to(cell.task))
        for component in (cell.task, cell.model, cell.optimizer, *list_scorers(spec), *applicable):
            if component.is_plug_in:
                distributions = {"train", *(spec.lengths if component is cell.task else ())}
                yield from (Probe(component, cell, name) for name in sorted(distributions))
    yield from _generate_shape_probes(request.cell for request in uses.values())


def _generate_shape_probes(cells: Iterable[Cell]) -> Iterator[Probe]:
    """Yield the optimizers' probes on the smallest models of each class, up to a total size."""
    unique = {(c.optimizer, c.model, c.task.layout): c for c in cells if c.optimizer.is_plug_in}
    parameter_counts: Counter[tuple[str, str]] = Counter()
    for cell in sorted(unique.values(), key=lambda cell: cell.model.m**2 * cell.model.l):
        if parameter_counts[key := (cell.optimizer.name, cell.model.name)] < _MAX_PROBED_PARAMETERS:
            parameter_counts[key] += cell.model.n_parameters(cell.task.layout)
            yield Probe(cell.optimizer, cell, uses_model_shapes=True)


def _list_plug_in_scorers(spec: EvalSpec) -> list[SpecComponent]:
    entries = {k: e["spec"] for labels in spec.baselines.values() for k, e in labels.items()}
    groups = (Estimator, entries.values()), (Metric, spec.metrics.values())
    return [cls.from_spec(s) for cls, specs in groups for s in specs if ":" in s["name"]]


def _select_version(grid: Grid, index: FingerprintIndex, probes: Sequence[Probe]) -> Component:
    """Return the subject of `probes` at the version with the same code, or at a new one."""
    subject = probes[0].subject
    recorded = list(map(subject.with_version, reversed(index.list_versions(subject))))
    for candidate in recorded:
        if index.list_edits(candidate) == [] and index.compare_code(candidate, probes) is not False:
            return candidate
    matching, uncompared = (
        [candidate for candidate in recorded if index.compare_code(candidate, probes) is verdict]
        for verdict in (True, None)
    )
    if _can_decide_without_code(index, matching):
        return matching[0]
    # Format 1 has no fingerprints, so its results are recomputed instead.
    stored_versions = list_stored_versions(index.store, subject)
    for version in () if matching else sorted({subject.full_version, *stored_versions}):
        if version not in index.list_versions(subject):
            candidate = subject.with_version(version)
            requests = _apply_version(grid, candidate).requests
            verdict = reproduces_results(index.store, candidate, requests)
            if verdict or (verdict is None and version not in stored_versions):
                return candidate
    if not matching and _can_decide_without_code(index, uncompared):
        return uncompared[0]
    versions = (*stored_versions, *index.list_versions(subject), subject.full_version)
    edit = 1 + max(int(version.partition(".")[2] or 0) for version in versions)
    pinned = subject.with_version(f"{subject.version}.{edit}")
    cause = "does not reproduce its stored results"
    if edits := next(filter(None, map(index.list_edits, matching or recorded[:1])), None):
        cause = f"has changed in {', '.join(edits)}"
    message = "%s %s. Stored results are kept; new ones have version %s."
    log.warning(message, subject.name, cause, pinned.full_version)
    return pinned


def _can_decide_without_code(index: FingerprintIndex, candidates: Sequence[Component]) -> bool:
    """Return whether to reuse the first of the versions that the outputs do not rule out.

    A store may have recorded no code, or only that of another Python version.
    """
    if len(candidates) == 1:
        return not index.list_edits(candidates[0])
    return bool(candidates) and not any(map(index.has_code_record, candidates))


def _apply_version(grid: Grid, pinned: Component) -> Grid:
    """Return `grid` with the full version of `pinned` on every component of its class."""
    if pinned.full_version == str(pinned.version):
        return grid
    labels: dict[str, str] = {}

    @functools.cache
    def pin(component: Any) -> Any:
        is_match = type(component) is type(pinned)
        result = component.with_version(pinned.full_version) if is_match else component
        if isinstance(component, Estimator):
            labels[component.label] = result.label
        return result

    def pin_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
        estimators = (pin(Estimator.from_spec(entry["spec"])) for entry in entries.values())
        return {estimator.label: build_baseline_entry(estimator) for estimator in estimators}

    @functools.cache
    def pin_spec(spec: EvalSpec) -> EvalSpec:
        metrics = (pin(Metric.from_spec(metric)) for metric in spec.metrics.values())
        baselines = {name: pin_entries(entries) for name, entries in spec.baselines.items()}
        return spec.with_fields(baselines=baselines, metrics={m.label: m.spec for m in metrics})

    def pin_cell(cell: Cell) -> Cell:
        training = cell.training.model_copy(update={"optimizer": pin(cell.optimizer)})
        return Cell(pin(cell.task), pin(cell.model), training)

    requests = [CellRequest(pin_cell(r.cell), pin_spec(r.eval_spec)) for r in grid.requests]
    search = replace(grid.search, baselines=[(pin(e), space) for e, space in grid.search.baselines])
    transitions = {
        key: [labels.get(item, item) for item in value] if isinstance(value, list) else value
        for key, value in grid.transitions.items()
    }
    return replace(grid, requests=requests, search=search, transitions=transitions)
