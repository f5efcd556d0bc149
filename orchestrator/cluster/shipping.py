"""Gives workers the driver's plug-ins, the files beside them, and its working directory.

Workers import a snapshot of the plug-ins' source, so an edit cannot affect a running sweep. Other
files are read in place, or from an uploaded copy on a node that lacks them.
"""

import importlib.abc
import importlib.machinery
import logging
import os
import pickle
import re
import shutil
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.grid.module_changes import SnapshotLoader
from orchestrator.grid.plug_in_modules import find_references, read_imported_source
from orchestrator.store.layout import FORMAT_FILE
from trainables.ops.backend import BACKEND_VARIABLE
from trainables.ops.heap import retain_freed_memory

MAX_UPLOAD_BYTES, MAX_UPLOAD_ENTRIES = 50 * 2**20, 1000
_EXCLUDED_DIRECTORY_MARKERS = FORMAT_FILE, "pyvenv.cfg", "conda-meta"

log = logging.getLogger(__name__)


def _list_files(entries: Iterable[Path]) -> list[Path] | None:
    """Return the files under `entries`, or None if they exceed the upload limits.

    Dotfiles, bytecode, stores and Python environments are omitted.
    """
    queue, files, entry_count, byte_count = deque(entries), [], 0, 0
    while queue:
        path = queue.popleft()
        if path.name.startswith(".") or path.name == "__pycache__" or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            files.append(path)
            byte_count += path.stat().st_size
        elif path.is_dir() and not any(
            os.access(path / m, os.F_OK) for m in _EXCLUDED_DIRECTORY_MARKERS
        ):
            queue.extend(path.iterdir())
        entry_count += 1
        if entry_count > MAX_UPLOAD_ENTRIES or byte_count > MAX_UPLOAD_BYTES:
            return None
    return files


def _find_import_root(module_name: str) -> Path | None:
    """Return the directory from which a module was imported, unless it is an installed library."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if not file or module_name.partition(".")[0] in ("orchestrator", "trainables", "__main__"):
        return None
    path = Path(file).absolute()
    depth = module_name.count(".") + (path.stem == "__init__")
    is_installed = {"site-packages", "dist-packages"} & {*path.parts}
    return None if is_installed or depth >= len(path.parents) else path.parents[depth]


class PlugInDirectory(importlib.abc.MetaPathFinder):
    """A snapshot of a directory that contains plug-ins. On a worker, it imports their modules."""

    def __init__(self, root: Path, grid_text: str, uploads_files: bool) -> None:
        self.root, self.is_complete = root, True
        self.module_paths = {
            name: Path(file).absolute().relative_to(root)
            for name, module in list(sys.modules.items())
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and file.endswith(".py")
            and _find_import_root(name) == root
            and Path(file).is_file()
        }
        self.sources = {p: read_imported_source(root / p) for p in self.module_paths.values()}
        paths = self._select_files(grid_text) if uploads_files else []
        self.files = {path.relative_to(root): path.read_bytes() for path in paths}

    def _select_files(self, grid_text: str) -> list[Path]:
        """Return all files, or if they are too many, the entries that the source or grid names."""
        entries = sorted(self.root.iterdir())
        if (files := _list_files(entries)) is not None:
            return files
        self.is_complete, selected = False, list[Path]()
        texts = grid_text, *(source.decode(errors="replace") for source in self.sources.values())
        words = {*re.findall(r"\w+(?:[.-]\w+)*", " ".join(texts))} | {
            p.parts[0] for p in self.sources
        }
        for entry in entries:
            is_named = entry.name.removesuffix(".py") in words or entry.name in words
            if is_named and _list_files([*selected, entry]) is not None:
                selected.append(entry)
        return _list_files(selected) or []

    def _has_identical_files(self) -> bool:
        with suppress(OSError):
            files = ((self.root / path, content) for path, content in self.files.items())
            return self.root.is_dir() and all(p.read_bytes() == content for p, content in files)
        return False

    def install(self, copy: Path) -> None:
        """Make the modules importable. The files are written to `copy` if this node lacks them."""
        if not self._has_identical_files():
            if not copy.exists():
                self._write_files(copy)
            self.root = copy
        sys.meta_path.insert(0, self)
        sys.path.append(str(self.root))  # For modules that a plug-in imports later.

    def _write_files(self, copy: Path) -> None:
        if not self.is_complete:
            log.warning(
                "%s is too large to upload, so this node has only the files that the plug-ins or "
                "the grid name, up to %d MiB. Mount it on every node if they need others.",
                self.root,
                MAX_UPLOAD_BYTES // 2**20,
            )
        partial = Path(tempfile.mkdtemp(dir=copy.parent))
        for path, content in self.files.items():
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            (partial / path).write_bytes(content)
        with suppress(OSError):  # Another worker on this node was first.
            partial.rename(copy)
        shutil.rmtree(partial, ignore_errors=True)

    def find_spec(self, fullname: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self.module_paths:
            return None
        path = self.module_paths[fullname]
        return SnapshotLoader(fullname, self.root / path, self.sources[path]).build_spec()


_installed_ids: set[str] = set()


class DriverEnvironment:
    """What a worker needs to import and read what the driver does. It is created on the driver."""

    def __init__(self, grid_data: object, is_embedded: bool) -> None:
        self.id, self.working_directory = uuid.uuid4().hex, Path.cwd()
        self.backend = os.environ.get(BACKEND_VARIABLE, "")
        self.import_path = [str(Path(entry).absolute()) for entry in sys.path]
        names = find_references(grid_text := repr(grid_data))
        self.module_names = sorted({module for module, _ in names} & sys.modules.keys())
        roots = sorted({*filter(None, map(_find_import_root, self.module_names))})
        self.directories = [PlugInDirectory(root, grid_text, not is_embedded) for root in roots]
        main = vars(sys.modules["__main__"])
        classes = {
            name: main[name] for module, name in names if module == "__main__" and name in main
        }
        self.pickled_main_classes = cloudpickle.dumps(classes)

    @property
    def task_options(self) -> dict[str, Any]:
        """Ray options that keep tasks off processes that have imported an earlier sweep's code."""
        return {"runtime_env": {"env_vars": {"ICLSWEEP_ENVIRONMENT_ID": self.id}}}

    def install(self) -> None:
        """Apply the environment to this worker process, once, and import the plug-ins."""
        if self.id in _installed_ids:
            return
        retain_freed_memory()
        os.environ[BACKEND_VARIABLE], working_directory = self.backend, self.working_directory
        for index, directory in enumerate(self.directories):
            session = ray.get_runtime_context()
            parent = Path(session.get_temp_dir(), session.get_session_name())
            driver_root = directory.root
            directory.install(parent / f"plug-ins-{self.id}-{index}")
            if self.working_directory.is_relative_to(driver_root):
                working_directory = directory.root / self.working_directory.relative_to(driver_root)
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        with suppress(OSError):  # This node may not have it.
            os.chdir(working_directory)
        vars(sys.modules["__main__"]).update(pickle.loads(self.pickled_main_classes))
        for name in self.module_names:
            importlib.import_module(name)
        _installed_ids.add(self.id)
