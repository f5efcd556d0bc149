"""Finds the requested cells that are pending, and the training that each needs."""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.eval_spec import EvalSpec, covers_spec, merge_specs
from orchestrator.evaluation.rows import describe_method
from orchestrator.grid.expansion import CellRequest
from orchestrator.store.filesystem import Store
from orchestrator.store.fingerprints import FingerprintIndex
from orchestrator.store.index import CellIndex
from orchestrator.store.layout import (
    WEIGHTS,
    get_tensor_path,
    list_checkpoint_steps,
    list_stored_keys,
)
from trainables.component import SpecComponent
from trainables.estimators.base import Estimator
from trainables.metrics.base import Metric
from trainables.settings import to_canonical_json
from trainables.training_settings import SEED_KEYS

_ALIASED_KEYS = ("schedule_steps", *SEED_KEYS)


@dataclass(frozen=True)
class RunSegment:
    """A range of one run's steps, and the cells to evaluate within it, ordered by epochs."""

    requests: list[CellRequest]
    start_step: int | None
    """The checkpoint step to resume from, or None if the cells' weights are already stored."""
    stop_step: float = math.inf
    """The step at which early stopping is known to end the run."""

    @functools.cached_property
    def steps(self) -> int:
        end = int(min(self.requests[-1].cell.training.epochs, self.stop_step))
        return 0 if self.start_step is None else end - self.start_step


@dataclass(frozen=True)
class Plan:
    segments: list[RunSegment]

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    @property
    def requests(self) -> list[CellRequest]:
        return [request for segment in self.segments for request in segment.requests]


def make_plan(requests: Iterable[CellRequest], store: Store, sweep: int | None = None) -> Plan:
    """Plan the pending `requests`. Cells that failed in sweep number `sweep` are not retried."""
    cell_index, fingerprints = CellIndex.read(store), FingerprintIndex(store)
    merge = functools.cache(functools.partial(_merge_with_stored, fingerprints))
    pending = defaultdict(list)
    for request in requests:
        cell, spec = request.cell, request.eval_spec
        status = cell_index.get_status(cell.id, spec, sweep)
        if status not in ("done", "pending"):
            continue
        stored = cell_index.eval_specs.get(cell.id)
        if status == "pending" or not _has_current_row(request, cell_index.descriptions[cell.id]):
            pending[cell.run_id].append(
                CellRequest(cell, merge(stored, spec)) if stored else request
            )
    trained_ids, checkpoint_steps = list_stored_keys(store, WEIGHTS), list_checkpoint_steps(store)
    stored_runs = {*checkpoint_steps, *cell_index.stop_steps}
    stored_runs |= {cell_id.partition("-")[0] for cell_id in trained_ids}
    segments: list[RunSegment] = []
    get_epochs = operator.attrgetter("cell.training.epochs")
    for run_id, run_requests in pending.items():
        run_requests.sort(key=get_epochs)
        if run_id in stored_runs:
            steps = [0, *checkpoint_steps.get(run_id, ())]
            stop_step = cell_index.stop_steps.get(run_id, math.inf)
            segments += _split_run(run_requests, trained_ids, steps, stop_step)
        else:
            segments.append(RunSegment(run_requests, 0))
    untrained = (
        r for segment in segments if segment.start_step is not None for r in segment.requests
    )
    require_imported_weights(untrained, store)
    return Plan(segments)


def _has_current_row(request: CellRequest, description: Sequence[str]) -> bool:
    """Return False if a finished cell's row would now assign it to another curve or method.

    One id can stand for two spellings, such as `seed: 0` with and without `pool_seed: 0`.
    """
    cell, (identity, *method) = request.cell, description
    may_differ = any(k in identity or getattr(cell.training, k) is not None for k in _ALIASED_KEYS)
    if may_differ and identity != to_canonical_json(cell.identity):
        return False
    return not cell.task.is_plug_in or method == [
        *describe_method(cell.task, request.eval_spec).values()
    ]


def _merge_with_stored(
    fingerprints: FingerprintIndex, stored: EvalSpec | None, requested: EvalSpec
) -> EvalSpec:
    """Return the union, without stored plug-ins whose code has changed. Their rows remain."""

    def is_current(component_type: type[SpecComponent], spec: dict[str, Any]) -> bool:
        try:
            component = component_type.from_spec(spec)
        except ValueError:
            return False
        is_same_version = component.spec == spec
        return not component.is_plug_in or (
            is_same_version
            and not fingerprints.list_edits(component)
            and bool(fingerprints.compare_code(component))
        )

    if stored is not None and not covers_spec(requested, stored):
        baselines = {
            name: {k: entry for k, entry in entries.items() if is_current(Estimator, entry["spec"])}
            for name, entries in stored.baselines.items()
        }
        metrics = {k: spec for k, spec in stored.metrics.items() if is_current(Metric, spec)}
        stored = stored.with_fields(baselines=baselines, metrics=metrics)
    return merge_specs(stored, requested)


def require_imported_weights(requests: Iterable[CellRequest], store: Store) -> None:
    for cell in (request.cell for request in requests):
        if cell.training.imported and not store.exists(get_tensor_path(WEIGHTS, cell.id)):
            raise UsageError(
                f"{store} has no imported weights for epochs = {cell.epochs} with these settings, "
                "and an imported run cannot be trained. Add them with `iclsweep import`."
            )


def _split_run(
    requests: list[CellRequest], trained_ids: set[str], steps: Sequence[int], stop_step: float
) -> Iterator[RunSegment]:
    """Group a run's sorted `requests` by the last checkpoint in `steps` up to their epochs."""
    by_start = defaultdict(list)
    for request in requests:
        checkpoint_step = steps[bisect.bisect_right(steps, request.cell.epochs) - 1]
        by_start[None if request.cell.id in trained_ids else checkpoint_step].append(request)
    for start, segment_requests in by_start.items():
        yield RunSegment(segment_requests, start, stop_step)
