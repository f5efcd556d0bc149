"""Makes the modules beside a grid importable, and guarantees that they are the ones imported."""

import ast
import importlib.machinery
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

from orchestrator.errors import UsageError
from orchestrator.grid.module_changes import prepare_unloading, require_unloaded_modules_unchanged

_REFERENCE = re.compile(r"\b([^\W\d][\w.]*?)(?:\.py)?:([^\W\d]\w*)")
_OWN_PACKAGES = ("orchestrator", "trainables")

_imported_sources: dict[str, dict[Path, bytes]] = {}
"""By top-level name: the files of the modules that earlier grids in this process used."""
_added_directories: list[str] = []
_import_specs: dict[str, importlib.machinery.ModuleSpec | None] = {}
"""The specs of those modules. `importlib.reload` replaces a module's spec."""


def find_references(text: str) -> list[tuple[str, str]]:
    """Return the module's and the class's name of each `module:Class` in `text`."""
    return _REFERENCE.findall(text)


def _find_top_level_names(text: str) -> set[str]:
    return {module.partition(".")[0] for module, _ in find_references(text)}


def prepare_imports(directory: Path, grid_text: str) -> None:
    """Put `directory` on `sys.path`, and unload modules whose files have since been edited.

    Raises:
        UsageError: A module that the grid needs has the name of another importable module, or a
            change that the caller has made to a module would be lost.
    """
    while _added_directories:
        if (previous := _added_directories.pop()) in sys.path:
            sys.path.remove(previous)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # Last, so that plug-ins shadow no library.
        _added_directories.append(str(directory))
    importlib.invalidate_caches()
    sources = dict(_find_sources(directory, grid_text))
    require_unloaded_modules_unchanged()
    _forget_reloaded_modules()
    # An unchanged module may hold references to an edited one, so all are unloaded together.
    if any(itertools.starmap(_is_stale, sources.items())):
        _unload_modules(_imported_sources | sources)
        _imported_sources.clear()
    for name, files in sources.items():
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() not in files:
            raise UsageError(
                f"{directory / name} has the name of another module, {spec.origin}, which Python "
                "would import instead. Rename it."
            )
    _imported_sources.update(sources)


def record_imports() -> None:
    """Record which imports the sources of `prepare_imports` belong to."""
    _import_specs.clear()
    _import_specs.update(
        {n: module.__spec__ for n, module in _list_modules(_imported_sources).items()}
    )


def read_imported_source(path: Path) -> bytes:
    """Return a file's content as of `prepare_imports`, if that has read it."""
    resolved = path.resolve()
    contents = (files[resolved] for files in _imported_sources.values() if resolved in files)
    return next(contents, None) or path.read_bytes()


def _list_modules(sources: dict[str, dict[Path, bytes]]) -> dict[str, ModuleType]:
    paths = {path for files in (*sources.values(), *_imported_sources.values()) for path in files}
    return {
        name: module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in sources
        and (_get_path(name) in paths or not _get_path(name).is_file())
    }


def _forget_reloaded_modules() -> None:
    """The source that the caller has reloaded a module from is unknown."""
    for name, spec in _import_specs.items():
        if getattr(sys.modules.get(name), "__spec__", spec) is not spec:
            _imported_sources.pop(name.partition(".")[0], None)


def _get_path(module_name: str) -> Path:
    return Path(getattr(sys.modules.get(module_name), "__file__", None) or "").resolve()


def _is_stale(name: str, files: dict[Path, bytes]) -> bool:
    if name in _imported_sources:
        return _imported_sources[name] != files
    started_at = psutil.Process().create_time()  # The caller may have imported it since.
    return _get_path(name) in files and any(path.stat().st_mtime > started_at for path in files)


def _unload_modules(sources: dict[str, dict[Path, bytes]]) -> None:
    files: dict[Path, bytes] = {}
    for group in (*sources.values(), *_imported_sources.values()):  # Earlier contents prevail.
        files |= group
    paths = {name: _get_path(name) for name in _list_modules(sources)}
    prepare_unloading({name: files[path] for name, path in paths.items() if path in files})
    for name in _list_modules(sources):
        del sys.modules[name]
    for path in files:
        with suppress(OSError):  # Bytecode is validated only by size and by seconds of mtime.
            Path(importlib.util.cache_from_source(str(path))).unlink()


def _find_sources(directory: Path, grid_text: str) -> Iterator[tuple[str, dict[Path, bytes]]]:
    """Yield each module or package in `directory` that the grid refers to, even indirectly."""
    pending, seen = _find_top_level_names(grid_text), {*_OWN_PACKAGES}
    while pending := pending - seen:
        seen.add(name := pending.pop())
        spec = importlib.machinery.PathFinder.find_spec(name, [str(directory)])
        if spec is None:
            continue
        is_package = spec.submodule_search_locations is not None
        paths = (directory / name).rglob("*.py") if is_package else [Path(str(spec.origin))]
        if spec.origin is None and (other := importlib.util.find_spec(name)) and other.origin:
            continue  # A directory without __init__.py, such as `logging/`, is not a module.
        files = {path.resolve(): path.read_bytes() for path in paths}
        yield name, files
        for content in files.values():
            pending |= set(_find_imports(content))


def _find_imports(content: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # The import reports it.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _find_top_level_names(node.value)
