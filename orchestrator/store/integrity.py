"""Notices results that a store's tables have lost, as when one store is copied over another."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import SweepError
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import WEIGHTS, list_stored_keys, open_store
from orchestrator.store.lease import read_lease
from orchestrator.store.manifest import read_latest_manifest
from orchestrator.store.tables import read_keys

CELL_TABLES = ("cells", "metrics", "pairs")
"""The tables in which every finished cell has rows."""

log = logging.getLogger(__name__)


def find_weights_without_rows(store: Store, tables: Iterable[str] = CELL_TABLES) -> set[str]:
    """Return the cells that have weights, but no rows in one of `tables`.

    It omits failed cells, and the cells of a running sweep, whose rows follow their weights.
    """
    if not (cell_ids := list_stored_keys(store, WEIGHTS)):
        return set()
    is_running = bool(read_lease(store))  # Read before the tables: without a lease, they are final.
    cell_ids -= set.intersection(*(read_keys(store, table) for table in tables))
    if cell_ids:
        cell_ids -= read_keys(store, "failures")
    if cell_ids and is_running:
        cell_ids -= read_latest_manifest(store).cell_ids
    return cell_ids


def report_weights_without_rows(store: Store, cell_ids: Collection[str]) -> None:
    if cell_ids:
        log.warning(
            "The results in %s are incomplete: its tables lack the rows of %d cell(s) in weights/, "
            "such as %s. A sweep was interrupted, or files were deleted or overwritten, as by "
            "copying one store over another. `iclsweep run` with those cells' grid scores them "
            "again from their weights.",
            store,
            len(cell_ids),
            min(cell_ids),
        )


def open_results(location: str | Path, table: str | None = None) -> Store:
    """Open a store to read `table`, or any table, and warn if rows are missing."""
    store = open_store(location)
    tables = [name for name in CELL_TABLES if table in (name, None) or name == "cells"]
    with suppress(SweepError):  # A corrupt file is an error only for a caller that reads it.
        report_weights_without_rows(store, find_weights_without_rows(store, tables))
    return store
