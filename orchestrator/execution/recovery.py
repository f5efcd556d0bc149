"""Store-wide recovery before a sweep, and garbage collection after it."""

import bisect
import logging
import shlex
from collections import defaultdict
from contextlib import suppress

from orchestrator.errors import MissingFileError
from orchestrator.evaluation import rows
from orchestrator.store import integrity, layout
from orchestrator.store.filesystem import Store
from orchestrator.store.index import CellIndex
from orchestrator.store.manifest import (
    list_sweep_numbers,
    read_latest_manifest,
    read_manifest,
    read_planned_cells,
)
from orchestrator.store.migration import migrate_store
from orchestrator.store.schema import TABLES
from orchestrator.store.staging import write_staged_rows
from orchestrator.store.tables import read_keys, read_parts
from orchestrator.store.tensors import load_tensors
from trainables.training.state import TrainState

log = logging.getLogger(__name__)


def recover_store(store: Store) -> None:
    """Remove temporary files, quarantine corrupt tables and migrate. It precedes planning."""
    _remove_temporary_files(store)
    for table in TABLES:
        for _ in read_parts(store, table):
            pass
    read_planned_cells(store, read_latest_manifest(store))
    layout.create_store(store)
    migrate_store(store)


def stage_missing_loss_curves(store: Store) -> None:
    if curves := _rebuild_loss_curves(store):
        write_staged_rows(store, curves)


def collect_garbage(store: Store) -> None:
    _remove_temporary_files(store)
    _remove_unused_checkpoints(store)


def report_incomplete_cells(store: Store) -> None:
    """Warn about cells of earlier sweeps that have lost rows, and name the grids to run again."""
    evaluated_ids = set[str]().union(*(read_keys(store, t) for t in integrity.CELL_TABLES))
    unscored_ids = integrity.find_weights_without_rows(store)
    cell_ids = (evaluated_ids - CellIndex.read(store).complete_ids) | unscored_ids
    for number in reversed(list_sweep_numbers(store)) if cell_ids else ():
        manifest = read_manifest(store, number)
        if manifest and (affected := cell_ids & manifest.cell_ids):
            cell_ids -= affected
            grid = manifest.provenance.get("grid_file", manifest.name)
            options = (part for override in manifest.overrides for part in ("--set", override))
            log.warning(
                "%d cells of sweep %d have lost rows. To score them again from their weights: %s",
                len(affected),
                number,
                shlex.join(["iclsweep", "run", str(grid), "--results", str(store), *options]),
            )
    integrity.report_weights_without_rows(store, cell_ids & unscored_ids)  # No manifest has them.


def _remove_temporary_files(store: Store) -> None:
    store.remove_partial_files()
    store.remove_directory(layout.RUNNING)


def _rebuild_loss_curves(store: Store) -> list[rows.Rows]:
    """Return the missing losses rows. A run's checkpoint contains its whole loss curve."""
    steps, curves = layout.list_checkpoint_steps(store), []
    for run_id in steps.keys() - read_keys(store, "losses"):
        with suppress(MissingFileError):
            state_dict = load_tensors(store, layout.get_state_path(run_id, steps[run_id][-1]))
            state = TrainState.from_state_dict(state_dict)
            curves.append(rows.build_loss_rows(run_id, state.loss_sums, state.step))
    return curves


def _remove_unused_checkpoints(store: Store) -> None:
    """Retain only each run's latest checkpoint, and those that a pending cell would resume from.

    A run that diverged before its first cell retains none.
    """
    cell_index, pending_epochs = CellIndex.read(store), defaultdict(list)
    diverged = {key for key, row in cell_index.failures.items() if row["status"] == "diverged"}
    pending_ids = read_latest_manifest(store).cell_ids - cell_index.eval_specs.keys() - diverged
    for run_id, epochs in map(layout.split_cell_id, pending_ids):
        pending_epochs[run_id].append(epochs)
    evaluated_runs = {layout.split_cell_id(cell_id)[0] for cell_id in cell_index.eval_specs}
    unusable_runs = {layout.split_cell_id(cell_id)[0] for cell_id in diverged} - evaluated_runs
    for run_id, steps in layout.list_checkpoint_steps(store).items():
        retained = {bisect.bisect_right(steps, epochs) - 1 for epochs in pending_epochs[run_id]}
        if run_id not in unusable_runs:
            retained.add(len(steps) - 1)
        for index, step in enumerate(steps):
            if index not in retained:
                store.remove(layout.get_state_path(run_id, step))
