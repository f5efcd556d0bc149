"""Blocks of SIMD vectors for Numba kernels, with NumPy-style broadcasting.

Numba's auto-vectoriser cannot keep several accumulators in registers across a loop. A block's
shape is a compile-time constant, so each operation on it is unrolled over its vectors.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8
"""The number of floats in a vector. LLVM splits a vector that is wider than a register."""
LOG2_E = math.log2(math.e)
"""Converts a natural exponent to an argument of `exp2`."""

inlined = numba.njit(
    error_model="numpy",
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
"""For a function that only kernels call. It must not allocate or return arrays."""
literal_intrinsic = intrinsic(prefer_literal=True)
"""For an intrinsic with arguments that must be compile-time constants."""

INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(INT, WIDTH)
_FMA = f"llvm.fmuladd.v{WIDTH}f32"

Intrinsic = tuple[Any, Callable[..., Any]]


class Block(types.Type):
    """`height` rows of `length` vectors each."""

    def __init__(self, height: int, length: int) -> None:
        self.height, self.length = height, length
        self.indices = [(row, column) for row in range(height) for column in range(length)]
        super().__init__(name=f"Block{height}x{length}")

    def unpack(self, builder: Any, value: Any) -> list[list[Any]]:
        vectors = cgutils.unpack_tuple(builder, value)
        return [vectors[i : i + self.length] for i in range(0, len(vectors), self.length)]


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(FLOATS, len(block.indices)))


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(list(lanes)))


def emit_splat(builder: Any, scalar: Any, width: int = WIDTH) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, INT(0))
    return emit_shuffle(builder, first, first, [0] * width)


def emit_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _make_lanewise(emit: Callable[..., Any], *operands: Any) -> Intrinsic:
    """Apply `emit` to each vector. Scalars, single rows and single columns are broadcast."""
    blocks = [Block(1, 1), *(operand for operand in operands if isinstance(operand, Block))]
    result = Block(max(b.height for b in blocks), max(b.length for b in blocks))

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        grids = [
            type_.unpack(builder, value)
            if isinstance(type_, Block)
            else [[emit_splat(builder, context.cast(builder, value, type_, types.float32))]]
            for type_, value in zip(signature.args, values, strict=True)
        ]
        # With the longer axis outermost, an outer product keeps the fewest operands in registers.
        is_wide = result.length > result.height
        vectors = {
            (r, c): emit(builder, *(grid[r % len(grid)][c % len(grid[0])] for grid in grids))
            for r, c in sorted(result.indices, key=operator.itemgetter(is_wide))
        }
        return cgutils.pack_array(builder, [vectors[index] for index in result.indices])

    return result(*operands), codegen


def _make_constant(block: Block, get_lanes: Callable[[int, int], Any]) -> Callable[..., Any]:
    vectors = [FLOATS(list(map(float, get_lanes(*index)))) for index in block.indices]
    return lambda _, builder, *__: cgutils.pack_array(builder, vectors)


@literal_intrinsic
def zeros(_: Any, height: Any, length: Any) -> Intrinsic:
    block = Block(height.literal_value, length.literal_value)
    return block(height, length), _make_constant(block, lambda *_: [0] * WIDTH)


@literal_intrinsic
def column_indices(_: Any, length: Any) -> Intrinsic:
    """Return one row of `length` vectors: 0, 1, 2, ..."""
    block = Block(1, length.literal_value)
    return block(length), _make_constant(block, lambda _, c: range(c * WIDTH, (c + 1) * WIDTH))


@literal_intrinsic
def row_indices(_: Any, height: Any) -> Intrinsic:
    block = Block(height.literal_value, 1)
    return block(height), _make_constant(block, lambda row, _: [row] * WIDTH)


@intrinsic
def to_row(_: Any, column: Any) -> Intrinsic:
    """Return a column of vectors as a row of the same vectors."""
    return Block(1, column.height)(column), lambda _, builder, signature, values: values[0]


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Intrinsic:
    """Return a * b + c."""
    return _make_lanewise(lambda builder, *abc: emit_call(builder, _FMA, FLOATS, *abc), a, b, c)


@intrinsic
def add_products(_: Any, a: Any, b: Any, sums: Any) -> Intrinsic:
    """Return `sums` plus a * b, summed along each axis on which `sums` has size 1."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        grids = [t.unpack(builder, v) for t, v in zip(signature.args, values, strict=True)]
        for r, c in Block(max(a.height, b.height), max(a.length, b.length)).indices:
            vectors = [grid[r % len(grid)][c % len(grid[0])] for grid in grids]
            grids[2][r % sums.height][c % sums.length] = emit_call(builder, _FMA, FLOATS, *vectors)
        return cgutils.pack_array(builder, [grids[2][r][c] for r, c in sums.indices])

    return sums(a, b, sums), codegen


@intrinsic
def sqrt(_: Any, a: Any) -> Intrinsic:
    name = f"llvm.sqrt.v{WIDTH}f32"
    return _make_lanewise(lambda builder, vector: emit_call(builder, name, FLOATS, vector), a)


def _emit_select_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return _emit_select_less(builder, b, a, a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Intrinsic:
    """Return the lanewise maximum, or `b` where either is NaN."""
    return _make_lanewise(_emit_maximum, a, b)


@intrinsic
def select_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Intrinsic:
    return _make_lanewise(_emit_select_less, a, b, then, otherwise)


@intrinsic
def _round(_: Any, a: Any) -> Intrinsic:
    name = f"llvm.rint.v{WIDTH}f32"
    return _make_lanewise(lambda builder, vector: emit_call(builder, name, FLOATS, vector), a)


@intrinsic
def _add_to_exponent(_: Any, a: Any, low_bits: Any) -> Intrinsic:
    def emit(builder: Any, vector: Any, bits: Any) -> Any:
        shifted = builder.shl(builder.bitcast(bits, _INTS), _INTS([23] * WIDTH))
        return builder.bitcast(builder.add(builder.bitcast(vector, _INTS), shifted), FLOATS)

    return _make_lanewise(emit, a, low_bits)


def _overload_arithmetic(operations: tuple[Any, ...], instruction: str) -> None:
    """Register the operator directly: an `overload` would compile a function for each shape."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b)

    def infer_type(_: Any) -> Callable[..., Any]:
        return lambda a, b: (
            _make_lanewise(emit, a, b)[0].return_type
            if isinstance(a, Block) or isinstance(b, Block)
            else None
        )

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _make_lanewise(emit, *signature.args)[1](context, builder, signature, values)

    for operation in operations:
        type_callable(operation)(infer_type)
        for operands in ((Block, Block), (Block, types.Number), (types.Number, Block)):
            lower_builtin(operation, *operands)(lower)


_overload_arithmetic((operator.add, operator.iadd), "fadd")
_overload_arithmetic((operator.sub,), "fsub")
_overload_arithmetic((operator.mul, operator.imul), "fmul")
_overload_arithmetic((operator.truediv,), "fdiv")


@intrinsic
def max_rows(_: Any, block: Any) -> Intrinsic:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = functools.partial(_emit_maximum, builder)
        columns = zip(*block.unpack(builder, values[0]), strict=True)
        return cgutils.pack_array(builder, [functools.reduce(emit, column) for column in columns])

    return Block(1, block.length)(block), codegen


def _emit_fold(builder: Any, vector: Any, width: int) -> Any:
    """Add the halves of `vector` until it has `width` lanes."""
    while (half := vector.type.count // 2) >= width:
        low, high = (emit_shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half))
        vector = builder.fadd(low, high)
    return vector


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Intrinsic:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        folded = _emit_fold(builder, builder.extract_value(values[0], 0), 1)
        return builder.extract_element(folded, INT(0))

    return types.float32(vector), codegen


@intrinsic
def sum_4_vectors(_: Any, block: Any) -> Intrinsic:
    """For each row of four vectors, return a vector whose lane i < 4 is the sum of vector i."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def merge(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
            lanes = [start + lane for start in range(0, WIDTH, 4) for lane in pattern]
            low, high = (emit_shuffle(builder, a, b, [i + s for i in lanes]) for s in (0, 2))
            return builder.fadd(low, high)

        interleave, concatenate = (0, WIDTH, 1, WIDTH + 1), (0, 1, WIDTH, WIDTH + 1)
        vectors = []
        for a, b, c, d in block.unpack(builder, values[0]):
            merged = merge(merge(a, b, interleave), merge(c, d, interleave), concatenate)
            sums = _emit_fold(builder, merged, 4)
            vectors.append(emit_shuffle(builder, sums, sums, [i % 4 for i in range(WIDTH)]))
        return cgutils.pack_array(builder, vectors)

    return Block(block.height, 1)(block), codegen


@inlined
def exp2(x: Any) -> Any:
    """Return 2^x for x <= 126, within 3e-7. A lower bound of 2^-80 prevents denormal products."""
    x = maximum(-80.0, x)
    fraction = x - _round(x)
    polynomial = fma(fraction, 0.00132647365, 0.00967151587)
    polynomial = fma(polynomial, fraction, 0.0555073375)
    polynomial = fma(polynomial, fraction, 0.24022242)
    polynomial = fma(polynomial, fraction, 0.693146978)
    # Adding 1.5 * 2^23 rounds x to an integer, and puts that in the low bits.
    return _add_to_exponent(fma(polynomial, fraction, 1.0), x + 12582912.0)
