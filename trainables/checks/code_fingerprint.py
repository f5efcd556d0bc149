"""Fingerprints of the code and the constants that a plug-in uses, as they are in memory.

They notice the edits that a sample of outputs cannot show. Libraries enter by name only.
"""

import argparse
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from trainables.checks.bytecode import find_mutated_names, generate_code_objects, list_operations
from trainables.checks.fingerprint import Fingerprint, sample_values, summarize_output
from trainables.component import Component, SpecComponent
from trainables.settings import compute_digest

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Code fingerprints are comparable only within one version, which fixes the bytecode."""

_LIBRARIES = {"orchestrator", "trainables"}
_OMITTED_MEMBERS = {
    *("between", "method", "defaults", "samples", "shifts", "version"),
    *("search_space", "task_type", "is_default_for", "applies_to"),
}
"""Members of a component that select what is computed, and do not affect how."""
_OPTIONAL_MEMBERS = {
    *("explain", "is_correct", "with_max_examples"),
    *("draw_shifted", "lengths_under", "pool_shifts"),
}
"""Members of a component that enable more scores. Adding one is no change, but editing it is."""
_MAX_ARRAY_VALUES = 4096


def fingerprint_code(roots: Sequence[type], modules: Sequence[ModuleType] = ()) -> Fingerprint:
    """Return an entry, such as `mine.SCALE`, for each definition that the classes `roots` reach.

    Variables that their code modifies, such as caches and counters, are omitted. If `modules` is
    given, the result is for those modules' variables instead.
    """
    packages = {root.__module__.partition(".")[0] for root in roots}
    survey = _Traversal(packages, set())
    survey.describe_all(roots)
    return _Traversal(packages, survey.mutated_names).describe_all(modules or roots)


def _is_special(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _get_library_name(value: Any) -> str:
    """Omit the submodule, which changes between a library's releases."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return f"{package}.{value.__name__}"


def _get_default(field: Any) -> Any:
    return field.default_factory or field.default


def _list_own_defaults(cls: type[BaseModel]) -> dict[str, Any]:
    """Omit inherited defaults, so that a new built-in setting is not an edit."""
    inherited = {
        (name, repr(_get_default(field)))
        for base in cls.__bases__
        for name, field in getattr(base, "model_fields", {}).items()
    }
    defaults = {name: _get_default(field) for name, field in cls.model_fields.items()}
    return {name: value for name, value in defaults.items() if (name, repr(value)) not in inherited}


class _Traversal:
    """Describes objects as JSON values, and follows their references to variables."""

    def __init__(self, packages: set[str], omitted_names: set[str]) -> None:
        self.packages, self.omitted_names = packages - _LIBRARIES, omitted_names
        self.mutated_names: set[str] = set()
        self._pending: deque[tuple[str, Any]] = deque()
        self._visited: set[tuple[str, int]] = set()
        self._retained: list[Any] = []
        """The visited objects, so that no id is reused."""
        self._ancestors: list[int] = []
        self._arrays: list[torch.Tensor] = []

    def describe_all(self, roots: Iterable[Any]) -> Fingerprint:
        for root in roots:
            if isinstance(root, ModuleType):
                self._follow_module(root, None)
            else:
                self._enqueue(f"{root.__module__}.{root.__qualname__}", root)
        digests, fingerprint = defaultdict(set), {}
        while self._pending:
            key, value = self._pending.popleft()
            self._arrays = []
            digests[key].add(compute_digest(self._describe(value)))
            if self._arrays:  # With a tolerance, because their rounding differs between machines.
                fingerprint[f"{key} (values)"] = summarize_output(torch.cat(self._arrays))
        for key, values in digests.items():  # A first value of 0 allows no tolerance.
            fingerprint[key] = [0.0, float(int(compute_digest(sorted(values))[:13], 16))]
        return fingerprint

    def _is_plug_in_module(self, name: str, file: str | None = None) -> bool:
        """Return whether a module is in a plug-in's package, or is not installed."""
        package = name.partition(".")[0]
        if package in self.packages or package == "__main__":
            return True
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            return False
        module = sys.modules.get(name)
        directory = next(iter(getattr(module, "__path__", ())), None)
        file = file or getattr(module, "__file__", None) or directory
        return file is not None and not {"site-packages", "dist-packages"} & {*Path(file).parts}

    def _is_plug_in_function(self, value: Any) -> bool:
        is_function = isinstance(value, FunctionType)
        return is_function and self._is_plug_in_module(value.__globals__.get("__name__", ""))

    def _is_state(self, name: str, value: Any) -> bool:
        is_mutated = name in self.omitted_names or f".{name}" in self.omitted_names
        return is_mutated and not isinstance(value, FunctionType | type | ModuleType)

    def _enqueue(self, key: str, value: Any) -> None:
        if (key, id(value)) not in self._visited:
            self._visited.add((key, id(value)))
            self._retained.append(value)
            self._pending.append((key, value))

    def _follow_variables(
        self, namespace: Mapping[str, Any], names: Iterable[str], attributes: set[str] | None
    ) -> None:
        """Enqueue a module's variables, and the `attributes` of those that are modules."""
        for name in sorted(namespace.keys() & set(names)):
            value, key = namespace[name], f"{namespace.get('__name__')}.{name}"
            if _is_special(name) or self._is_state(name, value):
                continue
            self._enqueue(key, value)
            if isinstance(value, ModuleType) and attributes is not None:
                self._follow_module(value, attributes)

    def _follow_module(self, module: ModuleType, attributes: set[str] | None) -> None:
        """Without a matching attribute, the code accesses the module dynamically, so follow all."""
        if id(module) not in self._ancestors and self._is_plug_in_module(module.__name__):
            self._ancestors.append(id(module))
            names = vars(module).keys() & (attributes or set())
            is_dynamic = not names or "getattr" in (attributes or ())
            self._follow_variables(
                vars(module), list(vars(module)) if is_dynamic else names, attributes
            )
            self._ancestors.pop()

    def _import_modules(self, code: CodeType, package: str | None) -> Iterator[ModuleType]:
        """Yield the plug-in modules that the import statements in a function's body refer to."""
        operations = list_operations(code)
        for index, (operation, name) in enumerate(operations):
            if operation == "IMPORT_NAME":
                (_, level), (_, members) = operations[index - 2 : index]
                with suppress(
                    Exception
                ):  # The import may be optional, or fail when it is executed.
                    name = importlib.util.resolve_name("." * level + name, package)
                    top_level = name.partition(".")[0]
                    spec = importlib.util.find_spec(top_level)
                    if spec and self._is_plug_in_module(top_level, spec.origin or top_level):
                        yield importlib.import_module(name)
                        for member in members or ():
                            if not hasattr(sys.modules[name], member):
                                yield importlib.import_module(f"{name}.{member}")

    def _describe_function(self, function: FunctionType) -> list[Any]:
        namespace, codes = function.__globals__, list(generate_code_objects(function.__code__))
        names = {name for code in codes for name in code.co_names}
        for code in codes:
            self.mutated_names |= find_mutated_names(code)
            for module in self._import_modules(code, namespace.get("__package__")):
                self._follow_module(module, names)
        operations = (operation for code in codes for operation in list_operations(code))
        loaded = {name for kind, name in operations if kind in ("LOAD_GLOBAL", "LOAD_NAME")}
        self._follow_variables(namespace, list(namespace) if "globals" in loaded else loaded, names)
        closure = {}
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is unbound.
                if name != "__class__" and not self._is_state(name, cell.cell_contents):
                    closure[name] = cell.cell_contents
                if isinstance(cell.cell_contents, ModuleType):
                    self._follow_module(cell.cell_contents, names)
        return [function.__code__, function.__defaults__, function.__kwdefaults__, closure]

    def _list_members(self, cls: type) -> dict[str, Any]:
        members = {
            name: value
            for name, value in vars(cls).items()
            if name not in ("_abc_impl", "model_config", "model_post_init")
            and not name.startswith("__annotate")
            and (not _is_special(name) or self._is_plug_in_function(value))
        }
        if issubclass(cls, BaseModel):
            private = cls.__private_attributes__.keys() - Component.__private_attributes__.keys()
            members |= {name: _get_default(cls.__private_attributes__[name]) for name in private}
            # The ids of tasks and models contain their defaults, but a spec omits them.
            if issubclass(cls, SpecComponent) or not issubclass(cls, Component):
                members |= _list_own_defaults(cls)
        omitted = _OMITTED_MEMBERS if issubclass(cls, Component) else ()
        return {n: v for n, v in members.items() if n not in omitted and not self._is_state(n, v)}

    def _describe_class(self, cls: type) -> list[Any]:
        name, members = f"{cls.__module__}.{cls.__qualname__}", self._list_members(cls)
        for key in sorted(members):
            self._enqueue(f"{name}.{key}", members[key])
        optional = _OPTIONAL_MEMBERS if issubclass(cls, Component) else set()
        return [cls.__qualname__, cls.__bases__, sorted(members.keys() - optional)]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name, self._describe(value.value)]
        if isinstance(value, float | np.floating):
            return f"{value:.12e}"
        if isinstance(value, str | PurePath):  # A directory may move, or be copied to a worker.
            path = PurePath(value)
            return "path" if path.is_absolute() and path.name else repr(str(value))
        if value is None or isinstance(value, int | complex | bytes | range | slice | torch.dtype):
            return repr(value)
        if id(value) in self._ancestors:
            return "cycle"
        self._ancestors.append(id(value))
        try:
            parts = [self._describe(part) for part in self._list_parts(value)]
        except Exception:  # An object may raise on any access. Its effect on the outputs remains.
            parts = [type(value).__name__]
        self._ancestors.pop()
        return sorted(parts, key=repr) if isinstance(value, Set) else parts

    def _list_parts(self, value: Any) -> Iterable[Any]:
        """Return the objects that determine how `value` behaves."""
        if isinstance(value, tuple | list | deque | Set):
            return [*value, *([type(value)] if hasattr(value, "_fields") else [])]
        if isinstance(value, dict | MappingProxyType):
            return list(value.items())
        if isinstance(value, CodeType):
            count = value.co_argcount + value.co_kwonlyargcount
            return [value.co_argcount, value.co_varnames[:count], list_operations(value)]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            is_plug_in = self._is_plug_in_module(str(value.__module__))
            return self._describe_class(value) if is_plug_in else [_get_library_name(value)]
        if self._is_plug_in_function(value):
            return self._describe_function(value)
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value.copy())
            self._arrays.append(sample_values(tensor.detach(), _MAX_ARRAY_VALUES).cpu().double())
            return [tuple(value.shape), str(value.dtype)]
        return self._list_wrapped_objects(value) or self._list_attributes(value)

    def _list_wrapped_objects(self, value: Any) -> list[Any]:
        if isinstance(value, functools.partial | functools.partialmethod):
            return [value.func, value.args, value.keywords]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [type(value), value.__func__]
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if wrapped is not None and self._is_plug_in_module(str(getattr(wrapped, "__module__", ""))):
            return [wrapped]
        return [_get_library_name(value)] if callable(value) and hasattr(value, "__name__") else []

    def _list_attributes(self, value: Any) -> list[Any]:
        attributes: dict[str, Any] = {}
        if isinstance(value, torch.nn.Module):
            attributes = {k: v for k, v in vars(value).items() if k[0] != "_" and k != "training"}
            attributes |= dict(value.named_children()) | dict(value.named_parameters(recurse=False))
            attributes |= dict(value.named_buffers(recurse=False))
        elif isinstance(value, BaseModel):
            attributes = {name: getattr(value, name) for name in type(value).model_fields}
        elif dataclasses.is_dataclass(value):
            attributes = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        elif isinstance(value, SimpleNamespace | argparse.Namespace) or self._is_plug_in_module(
            str(type(value).__module__)
        ):
            attributes = getattr(value, "__dict__", {})
        return [type(value), {k: v for k, v in attributes.items() if not self._is_state(k, v)}]
