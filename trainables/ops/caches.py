"""Gives Numba and Triton a cache directory when the installation and HOME are read-only."""

import functools
import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path


def is_writable(directory: Path) -> bool:
    """Return whether a file can be created in `directory`, which need not exist yet."""
    existing = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError:
        return False
    return True


@functools.cache
def _create_fallback_directory() -> Path:
    """Return a private temporary directory. A cache holds code, so no other user may own it."""
    directory = Path(tempfile.gettempdir(), f"iclsweep-cache-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return directory if is_private else Path(tempfile.mkdtemp(prefix="iclsweep-cache-"))


def find_cache_directories() -> dict[str, Path]:
    """Return a writable directory for `numba` and for `triton`: its own choice, if possible."""
    defaults = {
        "numba": [Path(__file__).parent / "cpu/__pycache__", user_cache_path("numba")],
        "triton": [Path(os.environ.get("TRITON_HOME", Path.home()), ".triton/cache")],
    }
    directories = {}
    for name, paths in defaults.items():
        configured = os.environ.get(f"{name.upper()}_CACHE_DIR")
        candidates = [Path(configured).absolute(), *paths] if configured else paths
        writable = next(filter(is_writable, candidates), None)
        directories[name] = writable or _create_fallback_directory() / name
    return directories


def find_cache_override(name: str) -> str | None:
    """Return the directory for `numba` or `triton`, or None if the library's default is right."""
    directory = find_cache_directories()[name]
    is_fallback = directory.parent.name.startswith("iclsweep-cache-")
    return str(directory) if is_fallback or f"{name.upper()}_CACHE_DIR" in os.environ else None


def ensure_writable_caches() -> None:
    """Set `TRITON_CACHE_DIR`, unless Triton's default is writable."""
    if directory := find_cache_override("triton"):
        os.environ["TRITON_CACHE_DIR"] = directory
