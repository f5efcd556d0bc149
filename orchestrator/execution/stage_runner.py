"""Runs the pending cells of one stage on an executor: baselines first, then packs."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from orchestrator.errors import UsageError
from orchestrator.evaluation import rows
from orchestrator.evaluation.baselines import BaselineError, list_baselines, save_missing_baselines
from orchestrator.execution.executor import Executor
from orchestrator.execution.monitor import Monitor
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.grid.expansion import CellRequest
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.periodic import run_periodically
from orchestrator.planning.packing import PackSpec
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.progress import format_duration
from orchestrator.store.filesystem import Store
from orchestrator.store.index import SweepStatus
from orchestrator.store.staging import Compactor, write_staged_rows
from trainables.ops.backend import BackendError, select_training_backend

_MAX_ROUNDS = 3
_COMPACTION_SECONDS, _COMPACTION_CPU_FRACTION = 2.0, 0.02

log = logging.getLogger(__name__)


def describe_costliest_shapes(packs: Sequence[PackSpec]) -> str | None:
    """Name up to three shapes that take most of the modelled time, if there are cheaper ones."""
    seconds, cell_counts = defaultdict[str, float](float), Counter[str]()
    for pack in packs:
        seconds[pack.shape_name] += pack.seconds
        cell_counts[pack.shape_name] += len(Plan(pack.segments).requests)
    total_seconds, fraction, parts = sum(seconds.values()), 0.0, []
    for name in sorted(seconds, key=lambda name: -seconds[name])[: min(3, len(seconds) - 1)]:
        share, count = seconds[name] / total_seconds, cell_counts[name]
        parts.append(f"{name} ({count:,} cell{'s' * (count != 1)}, {share:.0%})")
        if (fraction := fraction + share) > 0.5:
            return f"Most of the estimated time: {', '.join(parts)}."
    return None


@dataclass(frozen=True)
class StageRunner:
    store: Store
    sweep: int
    resources: ResourcesConfig
    executor: Executor
    compactor: Compactor
    on_rows_stored: Callable[[], None]
    """Called on a background thread, after trials' rows have reached the tables."""

    def replan(self, requests: Sequence[CellRequest]) -> Plan:
        self.compactor.compact()
        return make_plan(requests, self.store, self.sweep)

    def _record_failure(self, requests: Sequence[CellRequest], cause: str) -> None:
        failures = [rows.build_failed_rows(r.cell, self.sweep, cause) for r in requests]
        write_staged_rows(self.store, failures)

    def run_stage(self, requests: Sequence[CellRequest], plan: Plan) -> bool:
        """Execute `plan`, and return whether every cell is finished.

        It replans only if rows were deleted or corrupted during execution.
        """
        for _ in range(_MAX_ROUNDS):
            self._execute_plan(plan)
            self.compactor.compact()
            status = SweepStatus.read(self.store)
            if status.is_finished or status.counts["failed"]:
                return status.is_finished
            plan = self.replan(requests)
            if not plan.segments:
                break
        return False

    def _execute_plan(self, plan: Plan) -> None:
        resources, hardware = self.resources, self.executor.start(self.store, plan)
        scheduler = PackScheduler(plan, resources, hardware, self.replan, self._record_failure)
        packs, baselines = scheduler.schedule.packs, list_baselines(plan.requests)
        try:
            backend = select_training_backend("cuda" if scheduler.is_on_gpu else "cpu")
            log.info(
                "Training on %s with the %s backend.", scheduler.describe_devices(), backend.name
            )
            if summary := describe_costliest_shapes(packs):
                log.info("%s", summary)
            save_missing_baselines(self.store, baselines, self.executor.compute_baselines)
        except BackendError as error:
            raise UsageError(str(error)) from None
        except BaselineError as error:
            affected = [r for r in plan.requests if error.baseline in list_baselines([r])]
            self._record_failure(affected, str(error))
            return
        log.info(
            "Trials: %s, up to %s at a time.", f"{len(packs):,}", scheduler.schedule.slot_count
        )
        start = time.monotonic()
        self._run_packs(scheduler)
        if not scheduler.is_on_gpu and plan.steps:
            seconds = time.monotonic() - start
            core_seconds = sum(a.progress.training_seconds * a.pack.cpus for a in scheduler.started)
            log.info(
                "The trials took %s, and training steps used %.1f core-seconds.",
                format_duration(seconds),
                core_seconds,
            )

    def _run_packs(self, scheduler: PackScheduler) -> None:
        monitor = Monitor(scheduler, self.store, self.executor.publish_progress)

        def compact_rows() -> None:
            if self.compactor.compact():
                monitor.refresh_status()
                self.on_rows_stored()

        compaction = run_periodically(_COMPACTION_SECONDS, compact_rows, _COMPACTION_CPU_FRACTION)
        with closing(scheduler), monitor.run_in_background(), compaction:
            try:
                self.executor.run_packs(scheduler, self.store, self.sweep)
            except BaseException:
                self.store.cancel_retries()  # Retries in periodic threads would delay the exit.
                raise
