"""Selects rows by their columns, and cells by their settings."""

import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.store.configs import complete_config
from trainables.settings import convert_containers, format_unknown_choice

type Filters = Mapping[str, Any]
"""Maps a column or setting name to a value or a collection of values."""


def list_values(name: str, requested: Any) -> list[Any]:
    is_collection = isinstance(requested, Collection) and not isinstance(requested, str | Mapping)
    values = convert_containers(list(requested) if is_collection else [requested])
    return [math.inf if name == "k" and str(value).lower() == "inf" else value for value in values]


def build_condition(schema: pa.Schema, filters: Filters) -> pc.Expression:
    conditions = (_match_column(schema.field(name), value) for name, value in filters.items())
    return functools.reduce(operator.and_, conditions)


def _match_column(column: pa.Field, requested: Any) -> pc.Expression:
    try:
        values = pa.array(list_values(column.name, requested))
        if pa.types.is_string(values.type) != pa.types.is_string(column.type):
            values = pa.array(values.to_pylist(), column.type)  # A cast would equate 8 and "8".
        return pc.field(column.name).isin(values.cast(column.type))
    except pa.ArrowException:
        raise ValueError(f"{column.name} has type {column.type}, got {requested!r}") from None


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each setting, plus each entry of a nested mapping under a dotted name."""
    flat = {}
    for key, value in config.items():
        flat[prefix + key] = math.inf if (key, value) == ("k", "inf") else value
        if isinstance(value, dict):
            flat |= _flatten_config(value, f"{prefix}{key}.")
    return flat


def _get_name(value: Any) -> str:
    """Return the text that a string filter is compared with: `adamw` for `{name: adamw, ...}`."""
    return str(value.get("name") if isinstance(value, dict) else value).lower()


def select_by_settings(
    configs: Mapping[str, Mapping[str, Any]], filters: Filters, columns: Collection[str] = ()
) -> list[str]:
    """Return the keys of the configs that pass every filter. Strings match ignoring case.

    Raises:
        ValueError: No config has a filter's setting. The suggestion also covers `columns`.
    """
    settings = {key: _flatten_config(complete_config(config)) for key, config in configs.items()}
    known_names = {name for flat in settings.values() for name in flat}
    selected = list(settings)
    for name, requested in filters.items() if settings else ():
        if name not in known_names:
            kind = "column" if columns else "setting"
            raise ValueError(format_unknown_choice(kind, name, {*columns, *known_names}))
        values = list_values(name, requested)
        texts = {value.lower() for value in values if isinstance(value, str)}
        actual = ((key, settings[key].get(name)) for key in selected)
        selected = [key for key, value in actual if value in values or _get_name(value) in texts]
    return selected
