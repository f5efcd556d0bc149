"""Launches the embedded Ray before the driver imports torch, if the sweep will probably need it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from orchestrator.cluster.embedded import EmbeddedRay
from orchestrator.environment import resolve_store_location
from orchestrator.errors import SweepError
from orchestrator.grid.source import GridSource
from orchestrator.store.filesystem import Store
from orchestrator.store.manifest import read_latest_manifest


def launch_if_grid_is_new(
    embedded: EmbeddedRay, results: str | Path | None, name: str, source: GridSource
) -> None:
    """Launch `embedded`, unless another Ray may be in use or a local store last ran this grid."""
    if os.environ.get("RAY_ADDRESS") or "ray" in sys.modules:
        return
    with suppress(SweepError, OSError, ValueError):  # The sweep reports them.
        location = resolve_store_location(None if results is None else os.fspath(results), name)
        if isinstance(location, Path):
            manifest = read_latest_manifest(Store.from_location(location))
            if (manifest.grid, manifest.overrides) == (source.text, source.overrides):
                return
        embedded.launch()
