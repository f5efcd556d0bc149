"""The backward pass of attention for a head so narrow that a strip of it fits in registers.

It adds each key's gradient in a vector of partial sums, while that key's weights are in registers.
Separate products would read all weights twice more.
"""

import functools
import math

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import (
    STRIP,
    Matrix,
    broadcast_column,
    load,
    prefetch,
    store,
    store_masked,
)
from trainables.ops.cpu.simd import (
    WIDTH,
    add_products,
    column_indices,
    fma,
    maximum,
    select_less,
    sum_4_vectors,
    to_row,
    zeros,
)


@functools.cache
def make_attend_narrow_backward(width: int, has_mask: bool) -> Routine:
    group = 2 if width == 4 else width

    def attend_narrow_backward(
        d_queries: Matrix,
        d_keys: Matrix,
        d_values: Matrix,
        queries: Matrix,
        keys: Matrix,
        values: Matrix,
        weights: Matrix,
        d_out: Matrix,
        out: Matrix,
        inverse_sums: Matrix,
        d_scores: Matrix,
        partial_sums: Matrix,
        mask_scale: float,
        length: int,
        causal: bool,
        first_query: int,
        query_end: int,
    ) -> None:
        """Call it for the last queries first. The call for the first writes the keys' gradients.

        `d_scores` is scratch with one strip for each key. `partial_sums` has, for each key, a
        vector for each channel of the key and of the value.
        """
        scale, sums = 1 / math.sqrt(width), Matrix(partial_sums.address, WIDTH)
        for j in range(length if query_end >= length else 0):
            store(sums, 2 * width * j, 0, zeros(width, 1))
            store(sums, 2 * width * j + width, 0, zeros(width, 1))
        for i in range(first_query, query_end, STRIP):
            inverse = load(inverse_sums, 0, i, 1, 2)
            inverse = select_less(column_indices(2), length - i, inverse, 0.0)
            grads = load(d_out, 0, i, width, 2) * inverse
            offset = 0.0 - add_products(grads, load(out, 0, i, width, 2), zeros(1, 2))
            key_count = min(i + STRIP, length) if causal else length
            for j in range(key_count):
                prefetch(weights, j + weights.stride, i, 1)
                weight, value = load(weights, j, i, 1, 2), broadcast_column(values, 0, j, width)
                if has_mask:
                    total = maximum(0.0 - weight, weight) * offset
                    weight = maximum(0.0, weight) * mask_scale
                    d_score = fma(weight, add_products(value, grads, zeros(1, 2)), total)
                else:
                    d_score = weight * add_products(value, grads, offset)
                store(d_scores, j, 0, d_score)
                row = 2 * width * j + width
                store(sums, row, 0, add_products(grads, weight, load(sums, row, 0, width, 1)))
            for c in range(0, width, group):
                strip, d_strip = load(queries, c, i, group, 2) * scale, zeros(group, 2)
                for j in range(key_count):
                    d_score, row = load(d_scores, j, 0, 1, 2), 2 * width * j + c
                    d_strip = fma(broadcast_column(keys, c, j, group), d_score, d_strip)
                    store(sums, row, 0, add_products(strip, d_score, load(sums, row, 0, group, 1)))
                store(d_queries, c, i, d_strip * scale)
        by_key = Matrix(partial_sums.address, 2 * width * WIDTH)
        for j in range(0, 0 if first_query else length, 4):
            for c in range(width):
                totals = sum_4_vectors(to_row(load(by_key, j, c * WIDTH, 4, 1)))
                store_masked(d_keys, c, j, totals, 4, length - j)
                totals = sum_4_vectors(to_row(load(by_key, j, (width + c) * WIDTH, 4, 1)))
                store_masked(d_values, c, j, totals, 4, length - j)

    return Routine(attend_narrow_backward)
