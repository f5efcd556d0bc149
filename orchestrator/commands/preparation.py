"""Prepares a store and a grid for a command that writes results."""

from orchestrator.commands.check import report_collisions, require_sound_plug_ins
from orchestrator.grid.expansion import Grid
from orchestrator.planning.versions import list_plug_ins, pin_versions
from orchestrator.store.filesystem import Store
from orchestrator.store.fingerprints import FingerprintIndex
from orchestrator.store.layout import create_store
from orchestrator.store.lease import TABLE_LEASE, acquire_lease


def prepare_store(grid: Grid, store: Store) -> Grid:
    """Check the plug-ins, create the store, and return `grid` with the plug-ins' versions."""
    if not (plug_ins := list_plug_ins(grid)):
        create_store(store)
        return grid
    for plug_in in plug_ins:  # Before a check runs any code, and so fills its caches.
        grid.fingerprints.get_code(plug_in)
    require_sound_plug_ins(grid)
    report_collisions(grid)
    create_store(store)
    with acquire_lease(store, TABLE_LEASE) as leased:
        grid = pin_versions(grid, index := FingerprintIndex(leased, grid.fingerprints))
        index.save_records()
    return grid
