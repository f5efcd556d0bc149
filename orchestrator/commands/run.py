"""`iclsweep run`: leases the store, runs the grid's stages in order, and reports the results."""

import logging
import sys
import traceback
from contextlib import AbstractContextManager

from orchestrator.analysis.summary import format_complete_transitions
from orchestrator.cluster.embedded import EmbeddedRay
from orchestrator.cluster.executor import RayExecutor
from orchestrator.commands.analyze import rewrite_derived_tables
from orchestrator.commands.console import print_results
from orchestrator.commands.preparation import prepare_store
from orchestrator.commands.status import print_sweep_status
from orchestrator.errors import SweepError
from orchestrator.eval_spec import EvalSpec, merge_specs
from orchestrator.evaluation import rows
from orchestrator.evaluation.baselines import save_missing_baselines
from orchestrator.execution import recovery
from orchestrator.execution.executor import Executor
from orchestrator.execution.local_executor import LocalExecutor
from orchestrator.execution.stage_runner import StageRunner
from orchestrator.grid.expansion import Grid
from orchestrator.planning.plan import require_imported_weights
from orchestrator.search.pipeline import generate_stages
from orchestrator.search.study import save_search_results
from orchestrator.store.filesystem import Store
from orchestrator.store.index import SweepStatus
from orchestrator.store.lease import acquire_lease
from orchestrator.store.manifest import (
    SweepManifest,
    collect_provenance,
    list_sweep_numbers,
    write_manifest,
)
from orchestrator.store.staging import Compactor

log = logging.getLogger(__name__)


def run_and_report(
    grid: Grid, store: Store, debug: bool = False, embedded: EmbeddedRay | None = None
) -> None:
    """Run the sweep, print its results and write the report. Raise if it is unfinished."""
    executor = LocalExecutor(grid.resources) if debug else RayExecutor(grid, embedded)
    is_finished = run_sweep(grid, store, executor)
    print_sweep_status(status := SweepStatus.read(store))
    print(f"Store: {store}\n")
    print_results(store)
    sys.stdout.flush()
    try:
        from orchestrator.report.page import write_report  # Deferred: it is slow to import.

        print(f"\nReport: {write_report(store)}")
    except Exception as error:
        cause = error if isinstance(error, SweepError) else traceback.format_exc()
        print(f"The results are stored, but the report was not written: {cause}", file=sys.stderr)
    if not (is_finished and status.is_finished):
        raise SweepError(f"The sweep is unfinished: {status}.")


def run_sweep(
    grid: Grid, store: Store, executor_context: AbstractContextManager[Executor] | None = None
) -> bool:
    """Complete the pending cells, on Ray by default, and return whether every cell is finished.

    Finished cells remain in the store after Ctrl-C.
    """
    require_imported_weights(grid.requests, store)
    grid, is_finished = prepare_store(grid, store), False
    with acquire_lease(store) as leased_store:
        log.info("Store: %s", store)
        recovery.recover_store(leased_store)
        compactor = Compactor(leased_store)
        compactor.compact()
        recovery.stage_missing_loss_curves(leased_store)
        try:
            with executor_context or RayExecutor(grid) as executor:
                is_finished = _Sweep(grid, leased_store, executor, compactor).run_stages()
        except KeyboardInterrupt:
            leased_store.cancel_retries()
            log.warning("Interrupted. Run the same command to resume.")
        compactor.compact()
        recovery.collect_garbage(leased_store)
        recovery.report_incomplete_cells(leased_store)
        rewrite_derived_tables(leased_store)
    return is_finished


class _Sweep:
    def __init__(self, grid: Grid, store: Store, executor: Executor, compactor: Compactor) -> None:
        self.grid, self.store, self.executor = grid, store, executor
        self.manifest = SweepManifest(
            max(list_sweep_numbers(store), default=0) + 1,
            grid.name,
            grid.source.text,
            grid.source.overrides,
            grid.transitions,
            grid.report.model_dump(mode="json"),
            provenance=collect_provenance(grid.source.path),
        )
        number = self.manifest.number
        self.runner = StageRunner(
            store, number, grid.resources, executor, compactor, self._log_new_transitions
        )
        self._logged_lines: set[str] = set()

    def _log_new_transitions(self) -> None:
        for line in format_complete_transitions(self.store):
            if line not in self._logged_lines:
                self._logged_lines.add(line)
                log.info("%s", line)

    def run_stages(self) -> bool:
        specs: dict[str, EvalSpec] = {}
        for stage in generate_stages(self.grid, self.store):
            save_missing_baselines(self.store, stage.baselines, self.executor.compute_baselines)
            save_search_results(self.store, stage.search_results)
            if not stage.requests:
                continue
            for request in stage.requests:
                specs[request.cell.id] = merge_specs(specs.get(request.cell.id), request.eval_spec)
            plan = self.runner.replan(stage.requests)
            write_manifest(self.store, self.manifest, specs, rows.build_planned_rows(plan.requests))
            counts = (f"{n:,}" for n in (len(stage.requests), len(plan.requests), plan.steps))
            log.info("%s: %s cells, %s pending, %s steps to train.", stage.title, *counts)
            if plan.segments and not self.runner.run_stage(stage.requests, plan):
                return False
        return True
