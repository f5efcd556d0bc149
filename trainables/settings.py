"""Validated settings: the base class, annotated field types, errors and digests."""

import difflib
import functools
import hashlib
import json
from collections import UserString
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

__all__ = [
    "ADDED_LATER",
    "AnyCase",
    "Count",
    "NonNegative",
    "Number",
    "Positive",
    "SettingError",
    "Settings",
    "Size",
]

SettingPath = tuple[str | int, ...]

VALIDATION = "validation"
"""The `train` distribution with separate samples, so that model selection uses no test sample."""

VERSION_KEYS = ("task_version", "model_version")
"""In a stored config, unless the version is 1. A grid's values for them are ignored."""

ADDED_LATER = "added later"
"""Annotation for a new setting. Ids omit it at its default value, so stored ids stay valid."""


class SettingError(ValueError):
    """An invalid setting. Raise it in a validator to report the setting's line in the grid.

    Args:
        path: The keys and list indices that lead to the setting, such as `("sparsity",)`.
        cause: The message, which should name the value and the remedy.
    """

    def __init__(self, path: SettingPath, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        dotted_path = ".".join(part for part in self.path if isinstance(part, str))
        return f"{dotted_path}: {self.cause}" if dotted_path else self.cause


def call_with_path[T](path: SettingPath, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and re-raise a `ValueError` as a `SettingError` prefixed with `path`."""
    try:
        return function(*arguments)
    except SettingError as error:
        raise SettingError((*path, *error.path), error.cause) from None
    except ValueError as error:
        raise SettingError(path, str(error)) from None


def is_sequence(value: object) -> bool:
    """Return whether `value` stands for a list, as a tuple or OmegaConf's `ListConfig` does."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | UserString)


def convert_containers(value: Any) -> Any:
    """Return `value` with each mapping as a `dict` and each sequence as a `list`, at any depth."""
    if isinstance(value, Mapping):
        return {key: convert_containers(item) for key, item in value.items()}
    return list(map(convert_containers, value)) if is_sequence(value) else value


def format_choices(choices: Iterable[object]) -> str:
    *leading, last = map(str, choices)
    return f"{', '.join(leading)} or {last}" if leading else last


def format_unknown_choice(kind: str, value: object, choices: Iterable[str]) -> str:
    names = {choice.lower(): choice for choice in sorted(choices)}
    matches = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f" did you mean {names[matches[0]]!r}? Choose" if matches else " choose"
    return f"unknown {kind} {value!r};{hint} from {format_choices(names.values() or ['nothing'])}"


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, got {str(value).lower()}")
    return value


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Number = BeforeValidator(_reject_bool)
"""Annotation that rejects `true` and `false`, which pydantic would convert to 1 and 0."""
AnyCase = BeforeValidator(_normalize_case)
"""Annotation that strips and lowercases a string before validation."""
Count = Annotated[int, Field(ge=1, le=2**53), Number]
Size = Annotated[int, Field(ge=1, le=2**16), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]


_WORD_MEANINGS = {
    **dict.fromkeys(("none", "off", "no"), (None, False)),
    **dict.fromkeys(("on", "yes"), (True,)),
}
"""YAML 1.2 reads these words as strings. Where that is invalid, their meanings are tried."""


class Settings(BaseModel):
    """An immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    @classmethod
    def parse(cls, values: Any, at: SettingPath = ()) -> Self:
        """Validate a mapping of settings.

        Args:
            values: A mapping from field name to value.
            at: The path of `values` in the enclosing settings, which prefixes an error's path.

        Returns:
            The validated settings.

        Raises:
            SettingError: For the first unknown key, or else the first invalid value.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            error = _convert_validation_error(validation_error, at)
        if not isinstance(values, Mapping):
            raise error
        for key in values if cls.model_config["extra"] == "forbid" else ():
            if key not in cls.model_fields:
                cause = format_unknown_choice("setting", key, cls.model_fields)
                raise SettingError((*at, key), cause)
        key = next(iter(error.path[len(at) :]), None)
        word = values.get(key)
        for meaning in _WORD_MEANINGS.get(word.lower(), ()) if isinstance(word, str) else ():
            try:
                return cls.parse({**values, key: meaning}, at)
            except SettingError as next_error:
                if next_error.path[: len(at) + 1] != (*at, key):
                    raise
        raise error

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy without cached properties, which `update` could make stale."""
        copy = super().model_copy(update=update, deep=deep)
        for name in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[name]
        return copy

    def identity(self) -> dict[str, Any]:
        """Return the settings that enter an id: all but `ADDED_LATER` ones at their default."""
        identity = self.model_dump(mode="json")
        for key, default in _list_added_later_defaults(type(self)):
            if getattr(self, key) == default:
                identity.pop(key, None)
        return identity


@functools.cache
def _list_added_later_defaults(settings_type: type[Settings]) -> list[tuple[str, Any]]:
    fields = settings_type.model_fields.items()
    return [(key, field.default) for key, field in fields if ADDED_LATER in field.metadata]


def make_optional_section(settings_type: type[Settings]) -> BeforeValidator:
    """Return a validator that accepts `false` (None), `true` (the defaults) or a mapping."""

    def parse_section(raw_value: Any) -> Settings | None:
        if raw_value is None or raw_value is False:
            return None
        return settings_type.parse({} if raw_value is True else raw_value)

    return BeforeValidator(parse_section)


def _convert_validation_error(error: ValidationError, prefix: SettingPath) -> SettingError:
    details = error.errors()[0]
    path, inner_error = (*prefix, *details["loc"]), details.get("ctx", {}).get("error")
    if isinstance(inner_error, SettingError):
        return SettingError((*path, *inner_error.path), inner_error.cause)
    if inner_error is not None:
        return SettingError(path, str(inner_error))
    if details["type"] == "missing":
        return SettingError(path, "is missing")
    constraint = details["msg"].removeprefix("Input ")
    if details["type"] in ("model_type", "dict_type"):
        constraint = "should be a mapping of settings"
    return SettingError(path, f"{constraint}, got {details['input']!r:.60}")


to_canonical_json = json.JSONEncoder(sort_keys=True, allow_nan=False).encode


def compute_digest(value: object) -> str:
    return compute_json_digest(to_canonical_json(value))


def compute_json_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
