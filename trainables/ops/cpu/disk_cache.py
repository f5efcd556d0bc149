"""Numba's cache of the kernels: its directory, and the removal of corrupt files."""

import functools
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from trainables.ops.caches import find_cache_override

log = logging.getLogger(__name__)


def _decorate(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply a Numba decorator that caches. It reads `CACHE_DIR` only during this call."""
    numba.config.reload_config()  # A later reload for a changed variable would reset the value.
    original = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _find_override() or original
    try:
        return decorator(function)
    finally:
        numba.config.CACHE_DIR = original


@functools.cache
def _find_override() -> str | None:
    return find_cache_override("numba")


@functools.cache
def _get_directory() -> Path:
    """Return the directory in which Numba caches the functions of this package."""
    return Path(_decorate(numba.njit(cache=True), _is_readable).stats.cache_path)


def _is_readable(path: Path) -> bool:
    """Return whether the file's pickles load. An index has two: Numba's version and the entries."""
    try:
        with path.open("rb") as file:
            for _ in range(2 if path.suffix == ".nbi" else 1):
                pickle.load(file)
    except Exception:  # Corrupt data can raise any exception.
        return False
    return True


def compile_with_cache(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply a caching Numba decorator, after removing the function's files if one is corrupt.

    Numba does not sync its files, so a power failure can truncate them. It would then raise.
    """
    paths = list(_get_directory().glob(f"*.{function.__qualname__}-*.nb[ic]"))
    if corrupt_path := next((path for path in paths if not _is_readable(path)), None):
        log.warning("%s is unreadable, so its kernel is compiled again.", corrupt_path)
        for path in paths:
            path.unlink(missing_ok=True)
    return _decorate(decorator, function)
