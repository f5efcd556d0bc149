"""Refuses to lose a change that the caller has made to a plug-in's module in memory."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from orchestrator.errors import UsageError
from trainables.component import Component

_Definitions = dict[str, list[float]]

_unloaded_modules: WeakKeyDictionary[ModuleType, _Definitions] = WeakKeyDictionary()
"""The unloaded modules that the caller still refers to, as they were when they were unloaded."""
_built_models: WeakKeyDictionary[type, tuple[_Definitions, set[str]]] = WeakKeyDictionary()
"""For each class: its definitions at its first use, and those that have changed since."""


class SnapshotLoader(importlib.machinery.SourceFileLoader):
    """Compiles the given source, whatever the module's file or cached bytecode contains."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source, self.path)

    def build_spec(self) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_file_location(self.name, self.path, loader=self)


class _SnapshotFinder(importlib.abc.MetaPathFinder):
    def __init__(self, loaders: Iterable[SnapshotLoader]) -> None:
        self.loaders = {loader.name: loader for loader in loaders}

    def find_spec(self, fullname: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return self.loaders[fullname].build_spec() if fullname in self.loaders else None


def _fingerprint_modules(modules: list[ModuleType]) -> _Definitions:
    from trainables.checks.code_fingerprint import fingerprint_code  # Deferred: it imports torch.

    classes = (v for module in modules for v in vars(module).values() if isinstance(v, type))
    plug_ins = [cls for cls in classes if issubclass(cls, Component) and ":" in cls.class_name()]
    return fingerprint_code(plug_ins, modules)


def _list_differences(first: _Definitions, second: _Definitions) -> list[str]:
    from trainables.checks.fingerprint import list_differences

    return list_differences(first, second)


def _fingerprint_sources(finder: _SnapshotFinder) -> _Definitions:
    """Import temporary copies of the modules. The loaded ones are unaffected."""
    packages = {name.partition(".")[0] for name in finder.loaders}

    def remove_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    loaded, copies = remove_modules(), []
    sys.meta_path.insert(0, finder)
    try:
        for name in finder.loaders:
            with suppress(Exception):  # It may need a file that no longer exists.
                copies.append(importlib.import_module(name))
        return _fingerprint_modules(copies) if copies else {}
    finally:
        sys.meta_path.remove(finder)
        remove_modules()
        sys.modules.update(loaded)


def prepare_unloading(sources: Mapping[str, bytes]) -> None:
    """Raise `UsageError` if a loaded module differs from its source, or else watch it."""
    modules = [sys.modules[name] for name in sources]
    if not modules:
        return
    finder = _SnapshotFinder(
        SnapshotLoader(name, Path(str(sys.modules[name].__file__)), source)
        for name, source in sources.items()
    )
    actual, expected = _fingerprint_modules(modules), _fingerprint_sources(finder)
    if names := _list_differences(expected, actual):
        # A value that differs in every import, such as the time, was not set by the caller.
        random_names = _list_differences(expected, _fingerprint_sources(finder))
        if names := [name for name in names if name not in random_names]:
            raise UsageError(
                "A plug-in's file was written after Python started, but importing it again would "
                f"discard what is in memory: {', '.join(names)}. To use the file, call "
                "importlib.reload on that module. To vary a value, make it a setting of the class."
            )
    for module in modules:
        _unloaded_modules[module] = _fingerprint_variables(module)


def _fingerprint_variables(module: ModuleType) -> _Definitions:
    definitions = _fingerprint_modules([module])
    return {name: v for name, v in definitions.items() if name.startswith(f"{module.__name__}.")}


def require_unloaded_modules_unchanged() -> None:
    """Raise `UsageError`, once, if the caller has changed a module that is no longer in use."""
    for module, expected in list(_unloaded_modules.items()):
        if names := _list_differences(expected, actual := _fingerprint_variables(module)):
            _unloaded_modules[module] = actual
            raise UsageError(
                f"{', '.join(names)} was changed in a copy of {module.__name__} that is no longer "
                f"used, because its file was imported again. Repeat `import {module.__name__}`, "
                "and then the change."
            )


def require_model_unchanged(model: Component, definitions: _Definitions) -> None:
    """Raise `UsageError` if a `ModuleModel` has changed, because its built modules are cached."""
    first, names = _built_models.setdefault(type(model), (definitions, set()))
    names.update(_list_differences(first, definitions))
    if names:
        raise UsageError(
            f"{', '.join(sorted(names))} changed in memory after {model.name} was first built. "
            "Define that class again, or make the value one of its settings."
        )
