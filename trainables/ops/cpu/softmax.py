"""The attention routines, for a range of queries in one head of one sequence.

They vectorise along queries, so a narrow head fills the registers. Attention weights are stored
as (keys, queries), in base 2 and without their denominators. A dropped weight is stored negated.
"""

import functools
import math
from typing import Any

import numpy as np

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import (
    STRIP,
    Matrix,
    broadcast_column,
    broadcast_row,
    load,
    prefetch,
    store,
)
from trainables.ops.cpu.simd import (
    LOG2_E,
    column_indices,
    exp2,
    fma,
    inlined,
    max_rows,
    maximum,
    row_indices,
    select_less,
    zeros,
)


@inlined
def _compute_scores(keys: Matrix, j: int, queries: Matrix, i: int, width: int) -> Any:
    """Return `keys[:width, j : j + 4].T @ queries[:width, i : i + STRIP]`."""
    scores = broadcast_row(keys, 0, j, 4) * load(queries, 0, i, 1, 2)
    for c in range(1, width):
        scores = fma(broadcast_row(keys, c, j, 4), load(queries, c, i, 1, 2), scores)
    return scores


@functools.cache
def make_attend(group: int, is_narrow: bool, has_mask: bool) -> Routine:
    """`group` channels are accumulated at a time. A narrow head has only one group."""
    is_fused = is_narrow and group <= 2  # More sums would not fit in registers beside `exp2`.

    def attend(
        out: Matrix,
        inverse_sums: Matrix,
        weights: Matrix,
        queries: Matrix,
        keys: Matrix,
        values: Matrix,
        mask: Matrix,
        scaled: Matrix,
        scores: Matrix,
        width: int,
        length: int,
        causal: bool,
        first_query: int,
        query_end: int,
    ) -> None:
        """`scaled` and `scores` are scratch, with one strip for each channel and each key."""
        width = group if is_narrow else width
        scale = LOG2_E / math.sqrt(width)
        for i in range(first_query, query_end, STRIP):
            for c in range(width):
                store(scaled, c, 0, load(queries, c, i, 1, 2) * scale)
            key_count = min(i + STRIP, length) if causal else length
            maxima = zeros(1, 2) - np.inf
            for j in range(0, key_count, 4):
                block = _compute_scores(keys, j, scaled, 0, width)
                if j + 4 > (i if causal else length):
                    last_keys = column_indices(2) + i if causal else zeros(1, 2) + (length - 1)
                    last_keys = select_less(last_keys, length - 1, last_keys, length - 1)
                    block = select_less(last_keys - j, row_indices(4), -np.inf, block)
                store(scores, j, 0, block)
                maxima = maximum(maxima, max_rows(block))
            totals, sums = zeros(1, 2), zeros(group, 2)
            for j in range(key_count):
                weight = exp2(load(scores, j, 0, 1, 2) - maxima)
                totals += weight
                prefetch(weights, j + weights.stride, i, 1)
                if has_mask:
                    factor = load(mask, j, i, 1, 2)
                    store(weights, j, i, select_less(0.0, factor, weight, 0.0 - weight))
                    weight *= factor
                else:
                    store(weights, j, i, weight)
                if is_fused:
                    sums = fma(broadcast_column(values, 0, j, group), weight, sums)
                else:
                    store(scores, j, 0, weight)
            inverse = 1.0 / totals
            store(inverse_sums, 0, i, inverse)
            for c in range(0, width, group):
                if not is_fused:
                    sums = zeros(group, 2)
                    for j in range(key_count):
                        weight = load(scores, j, 0, 1, 2)
                        sums = fma(broadcast_column(values, c, j, group), weight, sums)
                store(out, c, i, sums * inverse)

    return Routine(attend)


@functools.cache
def make_attend_backward(group: int, has_mask: bool) -> Routine:
    def attend_backward(
        d_queries: Matrix,
        d_scores: Matrix,
        d_sums: Matrix,
        kept: Matrix,
        weights: Matrix,
        d_out: Matrix,
        out: Matrix,
        inverse_sums: Matrix,
        keys: Matrix,
        values: Matrix,
        mask_scale: float,
        width: int,
        length: int,
        causal: bool,
        first_query: int,
        query_end: int,
    ) -> None:
        """Also write `d_out` over the denominators to `d_sums`, and masked weights to `kept`."""
        scale = 1 / math.sqrt(width)
        for i in range(first_query, query_end, STRIP):
            inverse = load(inverse_sums, 0, i, 1, 2)
            inverse, delta = select_less(column_indices(2), length - i, inverse, 0.0), zeros(1, 2)
            for c in range(width):
                grad = load(d_out, c, i, 1, 2) * inverse
                store(d_sums, c, i, grad)
                delta = fma(grad, load(out, c, i, 1, 2), delta)
            key_count = min(i + STRIP, length) if causal else length
            for j in range(0, key_count, 4):
                prefetch(weights, j + weights.stride, i, 4)
                d_weights = _compute_scores(values, j, d_sums, i, width)
                if has_mask:
                    store(d_scores, j, i, d_weights)
                else:
                    store(d_scores, j, i, load(weights, j, i, 4, 2) * (d_weights - delta))
            for j in range(key_count if has_mask else 0):
                weight = load(weights, j, i, 1, 2)
                masked = maximum(0.0, weight) * mask_scale
                store(kept, j, i, masked)
                total = maximum(0.0 - weight, weight) * delta
                store(d_scores, j, i, masked * load(d_scores, j, i, 1, 2) - total)
            for c in range(0, width, group):
                sums = zeros(group, 2)
                for j in range(key_count):
                    d_score = load(d_scores, j, i, 1, 2)
                    sums = fma(broadcast_column(keys, c, j, group), d_score, sums)
                store(d_queries, c, i, sums * scale)

    return Routine(attend_backward)
