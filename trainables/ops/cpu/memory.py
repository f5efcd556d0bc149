"""Loads and stores of blocks, in matrices that are given by their address. None checks bounds."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from trainables.ops.cpu.simd import (
    INT,
    WIDTH,
    Block,
    Intrinsic,
    emit_call,
    emit_shuffle,
    emit_splat,
    inlined,
    literal_intrinsic,
)

STRIP = 2 * WIDTH
"""The number of columns that most routines process at once: two vectors."""
CACHE_LINE = 16
"""In floats."""

_FLOAT = ir.FloatType()
_INDICES = types.intp, types.intp


class Matrix(NamedTuple):
    """Entry (r, c) is the float at index `r * stride + c` from `address`. Address 0 means None."""

    address: int
    stride: int


@inlined
def get_matrix(array: Any, stride: int) -> Matrix:
    """Return a view of a contiguous array. The caller must keep the array alive."""
    address: Any = np.int64(array.ctypes.data)
    return Matrix(address, stride)


def _emit_address(builder: Any, values: Any, row_offset: int = 0, column_offset: int = 0) -> Any:
    """Return a pointer to an entry. `values` starts with a matrix, a row and a column."""
    matrix, row, column = values[:3]
    address, stride = cgutils.unpack_tuple(builder, matrix)
    pointer = builder.inttoptr(address, _FLOAT.as_pointer())
    row = builder.add(row, row.type(row_offset))
    for offset in (builder.mul(row, stride), column, column.type(column_offset)):
        pointer = builder.gep(pointer, [offset])
    return pointer


def _hide_column(builder: Any, values: Any) -> list[Any]:
    """Pass the column through empty assembly, so that LLVM neither unrolls nor rewrites its loop.

    Unrolling would spill registers, and the rewrite would increment a pointer for each row.
    """
    matrix, row, column = values[:3]
    function_type = ir.FunctionType(column.type, [column.type])
    return [matrix, row, builder.asm(function_type, "", "=r,0", [column], side_effect=False)]


def _emit_vector_addresses(builder: Any, values: Any, block: Block, width: int = WIDTH) -> Any:
    values = _hide_column(builder, values)
    pointer_type = ir.VectorType(_FLOAT, width).as_pointer()
    return [
        builder.bitcast(_emit_address(builder, values, row, column * WIDTH), pointer_type)
        for row, column in block.indices
    ]


@literal_intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any, height: Any, length: Any) -> Intrinsic:
    """Return `matrix[row : row + height, column : column + length * WIDTH]`."""
    block = Block(height.literal_value, length.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _emit_vector_addresses(builder, values, block)
        return cgutils.pack_array(builder, [builder.load(a, align=4) for a in addresses])

    return block(matrix, *_INDICES, height, length), codegen


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, block: Any) -> Intrinsic:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = _emit_vector_addresses(builder, values, block)
        for vector, address in zip(
            cgutils.unpack_tuple(builder, values[3]), addresses, strict=True
        ):
            builder.store(vector, address, align=4)

    return types.void(matrix, *_INDICES, block), codegen


def _define_broadcast(row_step: int, column_step: int) -> Any:
    @literal_intrinsic
    def broadcast(_: Any, matrix: Any, row: Any, column: Any, count: Any) -> Intrinsic:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            values = _hide_column(builder, values)
            offsets = [(i * row_step, i * column_step) for i in range(count.literal_value)]
            scalars = [builder.load(_emit_address(builder, values, *offset)) for offset in offsets]
            return cgutils.pack_array(builder, [emit_splat(builder, scalar) for scalar in scalars])

        return Block(count.literal_value, 1)(matrix, *_INDICES, count), codegen

    return broadcast


broadcast_column = _define_broadcast(1, 0)
"""Return a column of `count` vectors, of which vector i repeats `matrix[row + i, column]`."""
broadcast_row = _define_broadcast(0, 1)
"""Return a column of `count` vectors, of which vector i repeats `matrix[row, column + i]`."""


@intrinsic
def get_pointer(_: Any, matrix: Any, row: Any, column: Any) -> Intrinsic:
    """Return a pointer to `matrix[row, column]`, for scalar access by index."""
    signature = types.CPointer(types.float32)(matrix, *_INDICES)
    return signature, lambda context, builder, signature, values: _emit_address(builder, values)


@intrinsic
def load_integer(_: Any, address: Any, index: Any) -> Intrinsic:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], values[0].type.as_pointer())
        return builder.load(builder.gep(pointer, [values[1]]))

    return types.int64(*_INDICES), codegen


@literal_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any, height: Any) -> Intrinsic:
    """Prefetch the cache lines of `matrix[row : row + height, column]`. Any address is safe."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for offset in range(height.literal_value):
            address = _emit_address(builder, values, offset)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))

    return types.void(matrix, *_INDICES, height), codegen


def _emit_masked(builder: Any, count: Any, width: int, emit_full: Any, emit_partial: Any) -> None:
    """Branch on `count`, because masked instructions are slow on some processors."""
    is_full = builder.icmp_signed(">=", count, count.type(width))
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            emit_full()
        with partial:
            lanes = ir.VectorType(INT, width)(list(range(width)))
            bounds = emit_splat(builder, builder.trunc(count, INT), width)
            emit_partial(builder.icmp_signed("<", lanes, bounds))


@literal_intrinsic
def load_masked(
    _: Any, matrix: Any, row: Any, column: Any, height: Any, width: Any, count: Any
) -> Intrinsic:
    """Load min(`width`, `count`) columns of `height` rows. The other lanes are zero."""
    block, lane_count = Block(height.literal_value, 1), width.literal_value
    zero = ir.VectorType(_FLOAT, lane_count)(None)
    name = f"llvm.masked.load.v{lane_count}f32.p0"

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _emit_vector_addresses(builder, values, block, lane_count)
        results = [cgutils.alloca_once(builder, zero.type) for _ in addresses]

        def emit_loads(mask: Any = None) -> None:
            for address, result in zip(addresses, results, strict=True):
                if mask is None:
                    vector = builder.load(address, align=4)
                else:
                    vector = emit_call(builder, name, zero.type, address, INT(4), mask, zero)
                builder.store(vector, result)

        _emit_masked(builder, values[5], lane_count, emit_loads, emit_loads)
        lanes = [min(lane, lane_count) for lane in range(WIDTH)]
        vectors = [emit_shuffle(builder, builder.load(result), zero, lanes) for result in results]
        return cgutils.pack_array(builder, vectors)

    return block(matrix, *_INDICES, height, width, types.intp), codegen


@literal_intrinsic
def store_masked(
    _: Any, matrix: Any, row: Any, column: Any, block: Any, width: Any, count: Any
) -> Intrinsic:
    """Store the first min(`width`, `count`) lanes of a column of vectors."""
    lane_count = width.literal_value
    name = f"llvm.masked.store.v{lane_count}f32.p0"

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = _emit_vector_addresses(builder, values, block, lane_count)
        vectors = cgutils.unpack_tuple(builder, values[3])
        vectors = [emit_shuffle(builder, vector, vector, range(lane_count)) for vector in vectors]

        def emit_stores(mask: Any = None) -> None:
            for vector, address in zip(vectors, addresses, strict=True):
                if mask is None:
                    builder.store(vector, address, align=4)
                else:
                    emit_call(builder, name, ir.VoidType(), vector, address, INT(4), mask)

        _emit_masked(builder, values[5], lane_count, emit_stores, emit_stores)

    return types.void(matrix, *_INDICES, block, width, types.intp), codegen
