"""Resolves the arguments that the commands which take a grid share."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from orchestrator.environment import resolve_store_location
from orchestrator.errors import UsageError
from orchestrator.grid.expansion import Grid, ParseHook, read_grid
from orchestrator.grid.parsing import format_yaml
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import locate_results

type GridInput = str | Path | Mapping[str, Any]
type Overrides = Mapping[str, Any] | Sequence[str]


def resolve_arguments(
    grid: GridInput,
    results: str | Path | None,
    overrides: Overrides,
    on_parsed: ParseHook | None = None,
) -> tuple[Grid, Store, str]:
    """Return the grid, its store, and the store's location."""
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={format_yaml(value, None)}" for key, value in overrides.items()]
    overrides = [overrides] if isinstance(overrides, str) else overrides
    with redirect_stdout(sys.stderr):  # A plug-in may print when it is imported.
        parsed_grid = read_grid(grid, overrides, on_parsed)

    # Deferred: they import torch.
    from trainables.ops.backend import BackendError, get_override
    from trainables.ops.heap import retain_freed_memory

    retain_freed_memory()  # For the baselines that this process computes.
    try:
        get_override()
    except BackendError as error:
        raise UsageError(str(error)) from None
    text, name = None if results is None else os.fspath(results), parsed_grid.name
    return parsed_grid, locate_results(text, name), str(resolve_store_location(text, name))
