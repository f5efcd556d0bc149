"""The base class of tasks, models, estimators and optimizers: name, version and lookup."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Mapping, Set
from types import UnionType
from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import PrivateAttr, TypeAdapter, ValidationError

from trainables.settings import ADDED_LATER, Settings, compute_digest, format_unknown_choice


class Component(Settings):
    """A built-in component has the name of its module; a plug-in is named `module:Class`."""

    kind: ClassVar[str]
    is_listed: ClassVar[bool] = True
    """Whether `built_in()` includes this class."""
    version: ClassVar[int] = 1
    """Incrementing it makes a store keep, but not reuse, the results of earlier versions."""

    _edit: int = PrivateAttr(0)
    """Distinguishes the code of one `version` that a store has seen to compute different values."""

    @classmethod
    def class_name(cls) -> str:
        package, _, module = cls.__module__.rpartition(".")
        is_built_in = package == f"trainables.{cls.kind}s"
        return module if is_built_in else f"{cls.__module__}:{cls.__qualname__}"

    @property
    def name(self) -> str:
        return self.class_name()

    def __hash__(self) -> int:
        # Pydantic's own hash fails on a setting that is a mapping.
        return hash(self.identity_digest)

    @functools.cached_property
    def identity_digest(self) -> str:
        """The hash of `identity()`, which is cheaper to compare than the settings."""
        return compute_digest(self.identity())

    def identity(self) -> dict[str, Any]:
        version = self.full_version if self._edit else self.version
        return {"name": self.name, "version": version, "settings": super().identity()}

    @property
    def is_plug_in(self) -> bool:
        return ":" in self.name

    @property
    def full_version(self) -> str:
        """`version`, followed by the number of the edit if there is one, as in `1.2`."""
        return f"{self.version}.{self._edit}" if self._edit else str(self.version)

    def describe_version(self, key: str) -> dict[str, str]:
        """Return `{key: full_version}`, or {} at version 1, where stored settings omit it."""
        return {} if self.full_version == "1" else {key: self.full_version}

    def with_version(self, full_version: object) -> Self:
        """Return a copy with the edit number of `full_version`."""
        copy = self.model_copy()
        copy._edit = int(str(full_version).partition(".")[2] or 0)
        return copy

    @classmethod
    def built_in(cls) -> dict[str, type[Self]]:
        return _discover_built_ins(cls)

    @classmethod
    def find(cls, name: object) -> type[Self]:
        """Return the built-in or plug-in class for `name`, or raise `ValueError`."""
        if isinstance(name, str) and ":" in name:
            return _import_plug_in(cls, name.strip())
        built_ins = cls.built_in()
        component_type = built_ins.get(str(name).strip().lower().replace("-", "_"))
        if component_type is None:
            raise ValueError(format_unknown_choice(cls.kind, name, built_ins))
        return component_type


class SpecComponent(Component):
    """A component that a grid gives as a name, or as a mapping of `name` and its settings."""

    @classmethod
    def from_spec(cls, spec: str | Mapping[str, Any]) -> Self:
        """Build a component from a grid's entry.

        Args:
            spec: A name such as `lasso`, or a mapping such as `{name: lasso, alpha: 0.1}`.

        Returns:
            The component with those settings.

        Raises:
            ValueError: If the name is missing or unknown, or a setting is invalid.
        """
        settings = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        if "name" not in settings:
            raise ValueError(f"{cls.kind} {spec} has no name; use {{name: NAME, SETTING: VALUE}}")
        name = settings.pop("name")
        version = settings.pop("version", 1) if ":" in str(name) else 1
        return cls.find(name).parse(settings).with_version(version)

    @property
    def spec(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json", exclude_defaults=True)
        return {"name": self.name, **settings, **self.describe_version("version")}

    @property
    def label(self) -> str:
        """The name and any non-default settings, such as `lasso(alpha=0.1)`."""
        settings = ", ".join(f"{key}={value}" for key, value in self.spec.items() if key != "name")
        return f"{self.name}({settings})" if settings else self.name


@functools.cache
def _discover_built_ins(base: Any) -> dict[str, Any]:
    package = importlib.import_module(f"trainables.{base.kind}s")
    return {
        entry.name: member
        for entry in pkgutil.iter_modules(package.__path__)
        for member in vars(importlib.import_module(f"{package.__name__}.{entry.name}")).values()
        if isinstance(member, type(base))
        and issubclass(member, base)
        and member.__module__.endswith(f".{entry.name}")
        and member.is_listed
        and not inspect.isabstract(member)
    }


def _import_plug_in(base: Any, name: str) -> Any:
    module_name, _, class_name = name.partition(":")
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot import {module_name!r}: {cause}") from error
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if class_name not in classes:
        raise ValueError(format_unknown_choice(f"class in {module_name}:", class_name, classes))
    plug_in: Any = classes[class_name]
    if not issubclass(plug_in, base):
        raise ValueError(f"{name} must subclass {base.__module__}.{base.__name__}")
    if missing := sorted(getattr(plug_in, "__abstractmethods__", ())):
        raise ValueError(f"{name} must define {', '.join(missing)}")
    # A plug-in that predates a built-in field of the same name would apply its value twice.
    for parent in (c for c in plug_in.__mro__ if c.__module__.startswith("trainables.")):
        for key, field in getattr(parent, "model_fields", {}).items():
            if (
                ADDED_LATER in field.metadata
                and ADDED_LATER not in plug_in.model_fields[key].metadata
            ):
                raise ValueError(
                    f"{name} redefines the built-in setting {key}; rename the field, or give the "
                    "built-in setting another default in `defaults`"
                )
    _validate_class_attributes(plug_in)
    return plug_in


@functools.lru_cache(maxsize=256)
def _validate_class_attributes(plug_in: Any) -> None:
    """Raise `ValueError` unless each `ClassVar` of the base classes has its annotated type."""
    name = plug_in.class_name()
    for parent in (c for c in plug_in.__mro__ if c.__module__.startswith("trainables.")):
        for key, annotation in inspect.get_annotations(parent).items():
            if get_origin(annotation) is not ClassVar or key in plug_in.model_fields:
                continue
            (expected,) = get_args(annotation)
            type_name = re.sub(r"\w+\.", "", inspect.formatannotation(expected))
            if not hasattr(plug_in, key):
                raise ValueError(f"{name} must define the class attribute {key}: {type_name}")
            value = getattr(plug_in, key)
            is_property = hasattr(type(value), "__get__")
            if not is_property and not _has_type(value, expected):
                raise ValueError(f"{name}.{key} must have the type {type_name}, got {value!r:.60}")


def _has_type(value: object, expected: Any) -> bool:
    """Collections may replace each other, and a tuple of classes a class, as in `isinstance`."""
    if get_origin(expected) is type and isinstance(value, tuple | UnionType):
        members = value if isinstance(value, tuple) else get_args(value)
        return all(_has_type(member, expected) for member in members)
    try:
        TypeAdapter(expected).validate_python(list(value) if isinstance(value, Set) else value)
    except ValidationError:
        return False
    return not isinstance(value, str) or expected is str
