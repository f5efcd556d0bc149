"""Indexes the `pairs` table as arrays, for vectorised lookups of 100,000 cells or more."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.analysis.methods import Comparison, Floats
from orchestrator.store.schema import BLOCK_COUNT, MODEL, TARGET

Lengths = tuple[int, ...]
_KEY_STRIDE = 2**20
"""A row's key is `cell_index * _KEY_STRIDE + n_examples`."""


def _encode_column(column: pa.ChunkedArray) -> tuple[np.ndarray, dict[str, int]]:
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.indices.to_numpy(), {s: i for i, s in enumerate(encoded.dictionary.to_pylist())}


class Pairs:
    def __init__(self, table: pa.Table) -> None:
        self._codes = [_encode_column(table[name]) for name in ("distribution", "first", "second")]
        cell_codes, self._cell_indices = _encode_column(table["cell_id"])
        self._keys = cell_codes.astype(np.int64) * _KEY_STRIDE + table["n_examples"].to_numpy()
        self._blocks = pc.list_flatten(table["blocks"]).to_numpy().reshape(-1, BLOCK_COUNT)
        self._find_rows_cached = functools.cache(self._find_rows)

    def __contains__(self, cell_id: str) -> bool:
        return cell_id in self._cell_indices

    def _find_rows(self, *values: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted keys and the row indices that match (distribution, first, second)."""
        is_match = np.ones(len(self._keys), bool)
        for (codes, dictionary), value in zip(self._codes, values, strict=True):
            is_match &= codes == dictionary.get(value, -1)
        rows = np.flatnonzero(is_match)
        rows = rows[np.argsort(self._keys[rows])]
        return self._keys[rows], rows

    def _compute_keys(self, cell_ids: Sequence[str], lengths: Lengths) -> np.ndarray:
        cell_indices = np.array([self._cell_indices[cell_id] for cell_id in cell_ids])
        return cell_indices[:, None] * _KEY_STRIDE + np.array(lengths)

    def _gather_means(
        self, distribution: str, first: str, second: str, query: np.ndarray
    ) -> Floats:
        pair = (first, second) if second == TARGET else sorted((first, second))
        keys, rows = self._find_rows_cached(distribution, *pair)
        if len(keys) == 0:
            return np.full((len(query), BLOCK_COUNT), np.nan)
        indices = keys.searchsorted(query).clip(max=len(keys) - 1)
        means = self._blocks[rows[indices]].sum(1, dtype=np.float64) / query.shape[1]
        means[(keys[indices] != query).any(1)] = np.nan
        return np.asarray(means)

    def average_blocks(
        self, distribution: str, first: str, second: str, cell_ids: Sequence[str], lengths: Lengths
    ) -> Floats:
        """Return (cells, blocks) means over `lengths`. NaN for a cell with any row missing."""
        query = self._compute_keys(cell_ids, lengths)
        return self._gather_means(distribution, first, second, query)

    def build_comparison(
        self,
        distribution: str,
        between: Sequence[str],
        cell_ids: Sequence[str],
        lengths: Lengths,
        has_empty_prompt: bool,
    ) -> Comparison:
        (first, second), query = between, self._compute_keys(cell_ids, lengths)
        pairs = [(label, TARGET) for label in (MODEL, first, second)]
        pairs += [(MODEL, first), (MODEL, second), (first, second)]
        means = [self._gather_means(distribution, *pair, query) for pair in pairs]
        no_context_risk = self.get_no_context_risk(distribution, second, cell_ids, has_empty_prompt)
        return Comparison._make([*means, no_context_risk])

    def get_no_context_risk(
        self, distribution: str, label: str, cell_ids: Sequence[str], has_empty_prompt: bool
    ) -> Floats:
        """Return the risk with no examples. NaN unless the grid has it, as it may be left over."""
        if not has_empty_prompt:
            return np.full((len(cell_ids), BLOCK_COUNT), np.nan)
        return self.average_blocks(distribution, label, TARGET, cell_ids, (0,))
