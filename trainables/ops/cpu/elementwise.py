"""Copies between tensors and tiles, with an optional elementwise factor and addend."""

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import (
    CACHE_LINE,
    STRIP,
    Matrix,
    load,
    load_masked,
    prefetch,
    store,
    store_masked,
)
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.simd import WIDTH

_PREFETCH_ROWS = 4
_VECTORS_IN_LINE = CACHE_LINE // WIDTH


@Routine
def _copy(
    out: Matrix, x: Matrix, factor: Matrix, addend: Matrix, row_count: int, column_count: int
) -> None:
    plain_count = 0 if factor.address or addend.address else column_count & -CACHE_LINE
    for row in range(row_count):
        for column in range(0, plain_count, CACHE_LINE):
            prefetch(x, row + _PREFETCH_ROWS, column, 1)
            prefetch(out, row + _PREFETCH_ROWS, column, 1)
            store(out, row, column, load(x, row, column, 1, _VECTORS_IN_LINE))
        for column in range(plain_count, column_count, WIDTH):
            count = column_count - column
            prefetch(x, row + _PREFETCH_ROWS, column, 1)
            prefetch(out, row + _PREFETCH_ROWS, column, 1)
            values = load_masked(x, row, column, 1, WIDTH, count)
            if factor.address:
                values *= load_masked(factor, row, column, 1, WIDTH, count)
            if addend.address:
                values += load_masked(addend, row, column, 1, WIDTH, count)
            store_masked(out, row, column, values, WIDTH, count)


def record_copy(
    program: Program,
    out: View,
    x: View,
    factor: View | None = None,
    addend: View | None = None,
    column_count: int = 0,
) -> View:
    """Set `out` to x * factor + addend, by default in all columns of the tile, and return it."""
    program.call(_copy, out, x, factor, addend, x.row_count, column_count or program.column_count)
    return out


def clear_padding(program: Program, tile: View) -> None:
    """Zero the strip after the last token."""
    zeros = program.repeat_scalar(0.0, tile.row_count)
    record_copy(program, tile.at(0, program.token_count), zeros, column_count=STRIP)
