"""Upgrades a store of an earlier format before a sweep writes to it. Reading needs no upgrade."""

from orchestrator.store.filesystem import Store
from orchestrator.store.layout import read_format_version, write_format_version
from orchestrator.store.schema import FORMAT_VERSION
from orchestrator.store.tables import add_missing_columns, list_parts, read_part, write_part


def migrate_store(store: Store) -> None:
    """Add `cells.backend`. An interrupted migration is completed by the next call."""
    if read_format_version(store) < FORMAT_VERSION:
        write_format_version(store)  # First, so that no earlier release writes to a mixed store.
    for name in list_parts(store, "cells").values():
        rows = read_part(store, name)
        if "backend" not in rows.column_names:
            write_part(store, name, add_missing_columns(rows, "cells"))
