"""Validates a user's DataFrame of curves, and converts its columns to numbers."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from orchestrator.analysis.methods import Floats
from orchestrator.store.schema import BLOCK_COUNT
from trainables.settings import format_unknown_choice

_MISSING_TEXTS = ("", "nan", "none", "null", "na", "n/a")


def flatten_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its named index levels as columns, unless a column has that name."""
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"frame must be a pandas DataFrame, got {type(frame).__name__}")
    for column in frame.columns[frame.columns.duplicated()]:
        raise ValueError(f"frame has several columns named {column!r}")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(levels) if levels else frame).reset_index(drop=True)


def require_columns(frame: pd.DataFrame, columns: Sequence[str]) -> None:
    for column in columns:
        if not isinstance(column, Hashable) or column not in frame.columns:
            raise ValueError(format_unknown_choice("column", column, map(str, frame.columns)))


def parse_numbers(
    column: pd.Series, minimum: float = -np.inf, allows_inf: bool = False, allows_nan: bool = False
) -> Floats:
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    is_valid = (numbers >= minimum) & (np.isfinite(numbers) | allows_inf)
    for value in column[~is_valid]:
        if not (allows_nan and (pd.isna(value) or str(value).strip().lower() in _MISSING_TEXTS)):
            expected = "finite numbers" if minimum < 0 else f"numbers of at least {minimum}"
            raise ValueError(f"column {column.name!r} must contain {expected}, got {value!r}")
    return np.asarray(numbers)


def parse_labels(column: pd.Series) -> pd.Series:
    """Return labels in which a number and its text are equal, such as the seeds 0 and "0"."""
    if column.isna().any():
        raise ValueError(f"column {column.name!r} has a missing value")
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers if numbers.notna().all() else column.astype(str).str.strip()


def parse_blocks(column: pd.Series) -> Floats:
    """Return (rows, `BLOCK_COUNT`) block means, from a mean or the samples' values in each row."""
    is_array = np.array([pd.api.types.is_list_like(value) for value in column], bool)
    blocks = np.empty((len(column), BLOCK_COUNT))
    means = parse_numbers(column[~is_array], minimum=0, allows_inf=True, allows_nan=True)
    blocks[~is_array] = means[:, None]
    for index, values in zip(np.flatnonzero(is_array), column[is_array], strict=True):
        samples = np.asarray(values)
        if samples.ndim != 1 or len(samples) < BLOCK_COUNT or samples.dtype.kind not in "fiu":
            expected = f"a number, or {BLOCK_COUNT} or more numbers"
            raise ValueError(f"column {column.name!r} must have {expected} per row, got {values!r}")
        sums = np.bincount(np.arange(len(samples)) % BLOCK_COUNT, samples)
        blocks[index] = sums * (BLOCK_COUNT / len(samples))
    return blocks
