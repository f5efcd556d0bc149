"""The two matrix products, which differ in whether tokens are columns or the inner dimension."""

import functools
from collections.abc import Iterator

from trainables.ops.cpu.elementwise import record_copy
from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import (
    CACHE_LINE,
    STRIP,
    Matrix,
    broadcast_column,
    load,
    load_masked,
    prefetch,
    store,
    store_masked,
)
from trainables.ops.cpu.program import Operand, Program, View
from trainables.ops.cpu.simd import WIDTH, fma, sum_4_vectors, to_row, zeros

_MAX_INNER = 128
"""A longer inner dimension is split, so that a few rows and a strip stay in the L1 cache."""
_FLOATS_IN_L1 = 4096


@functools.cache
def _make_multiply(height: int) -> Routine:
    def multiply(
        out: Matrix,
        left: Matrix,
        left_step: int,
        right: Matrix,
        bias: Matrix,
        factor: Matrix,
        addend: Matrix,
        row_count: int,
        inner: int,
        column_count: int,
    ) -> None:
        for row in range(0, row_count, height):
            for column in range(0, column_count, STRIP):
                prefetch(out, row + height, column, height)
                sums = zeros(height, 2)
                if bias.address:
                    sums += broadcast_column(bias, row, 0, height)
                for i in range(inner):
                    weights = broadcast_column(left, row, i * left_step, height)
                    sums = fma(weights, load(right, i, column, 1, 2), sums)
                if factor.address:
                    prefetch(factor, row + height, column, height)
                    sums *= load(factor, row, column, height, 2)
                if addend.address:
                    sums += load(addend, row, column, height, 2)
                store(out, row, column, sums)

    return Routine(multiply)


@functools.cache
def _make_contract(height: int) -> Routine:
    def contract(
        out: Matrix,
        left: Matrix,
        right: Matrix,
        row_count: int,
        column_count: int,
        inner: int,
        scale: float,
        is_accumulated: bool,
        diagonal: int,
    ) -> None:
        group_size = max(4, _FLOATS_IN_L1 // inner & -4)
        for first in range(0, column_count, group_size):
            ahead = (first + group_size) * right.stride
            for row in range(0, row_count, height):
                for column in range(first, min(first + group_size, column_count), 4):
                    if height > 2:  # Spread the next group's cache misses over this group.
                        prefetch(Matrix(right.address, CACHE_LINE), 0, ahead, 4)
                        ahead += 4 * CACHE_LINE
                    sums = zeros(height, 4)
                    for t in range(max(0, column - diagonal) & -STRIP, inner, STRIP):
                        others = to_row(load(right, column, t, 4, 1))
                        sums = fma(load(left, row, t, height, 1), others, sums)
                        others = to_row(load(right, column, t + WIDTH, 4, 1))
                        sums = fma(load(left, row, t + WIDTH, height, 1), others, sums)
                    totals, count = sum_4_vectors(sums) * scale, column_count - column
                    if is_accumulated:
                        totals += load_masked(out, row, column, height, 4, count)
                    store_masked(out, row, column, totals, 4, count)

    return Routine(contract)


def _split_rows(row_count: int, heights: tuple[int, int, int]) -> Iterator[tuple[int, int, int]]:
    """Yield (height, first row, row count), with as few rows of the last height, 1, as possible."""
    largest, second, _ = heights
    options = range(row_count // largest * largest, -1, -largest)[:2]
    largest_end = min(options, key=lambda end: (row_count - end) % second)
    bounds = 0, largest_end, row_count - (row_count - largest_end) % second, row_count
    for height, start, stop in zip(heights, bounds, bounds[1:], strict=False):
        if stop > start:
            yield height, start, stop - start


def _get_rows(view: View | None, row: int) -> View | None:
    return view and view.at(row)


def record_product(
    program: Program,
    out: View,
    left: View,
    right: View,
    is_transposed: bool = False,
    bias: View | None = None,
    factor: View | None = None,
    addend: View | None = None,
    column_count: int = 0,
) -> None:
    """Set `out` to (left @ right + bias) * factor + addend, or with `left` transposed."""
    column_count = column_count or program.column_count
    for start in range(0, right.row_count, _MAX_INNER):
        rows = right.at(start, 0, _MAX_INNER)
        weights, step = left.at(0, start), 1
        if is_transposed:
            weights = left.at(start, 0, rows.row_count)
            if weights.stride % 32 == 0 and weights.stride * rows.row_count > _FLOATS_IN_L1:
                padded = program.allocate(rows.row_count, out.row_count)  # Avoids cache conflicts.
                weights = record_copy(program, padded, weights, column_count=out.row_count)
            weights, step = weights._replace(stride=1), weights.stride
        for height, row, row_count in _split_rows(out.row_count, (6, 4, 1)):
            epilogue = (_get_rows(view, row) for view in (bias, factor, addend))
            operands = out.at(row), weights.at(row), step, rows, *epilogue
            program.call(_make_multiply(height), *operands, row_count, rows.row_count, column_count)
        bias, addend = None, out


def record_contraction(
    program: Program,
    out: View,
    left: View,
    right: View,
    inner: int,
    scale: float = 1.0,
    is_accumulated: Operand | bool = False,
    diagonal: int | None = None,
) -> None:
    """Set `out` to scale * left @ right.T over `inner` columns, or add that to it.

    If `diagonal` is set, row j of `right` is taken to be zero before column j - `diagonal`.
    """
    diagonal = right.row_count if diagonal is None else diagonal
    for height, row, row_count in _split_rows(left.row_count, (3, 2, 1)):
        operands = out.at(row), left.at(row), right, row_count, right.row_count, inner
        program.call(_make_contract(height), *operands, scale, is_accumulated, diagonal)
