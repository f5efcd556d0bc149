"""Linear layers and MLPs on a tile."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from trainables.ops.cpu.gelu import record_gelu
from trainables.ops.cpu.matmul import record_contraction, record_product
from trainables.ops.cpu.program import TILE_INDEX, Operand, Program, View
from trainables.ops.cpu.tiling import Parameter, TiledOperation, apply_tiled
from trainables.ops.reference import Affine

_MAX_HIDDEN_ROWS = 96
"""An MLP processes this many hidden units at a time, which stay in the L2 cache."""


class Epilogue(NamedTuple):
    """Turns a layer's output y into y * factor + addend."""

    factor: View | None = None
    addend: View | None = None


class BranchBackward(Protocol):
    """A `Backward` that keeps the output's gradient, and adds an optional term to its result."""

    def __call__(self, d_out: View, addend: View | None = None) -> View: ...


_NO_EPILOGUE = Epilogue()


def require_shape(name: str, view: View, row_count: int, column_count: int = 1) -> None:
    """Validate a parameter, because routines do not check bounds."""
    if (view.row_count, view.stride) != (row_count, column_count):
        found = f"{name} is {view.row_count} x {view.stride} for each run"
        raise ValueError(f"{found}; expected {row_count} x {column_count}")


def record_row_sums(program: Program, gradient: View, terms: View) -> None:
    """Accumulate the sum of each row of `terms` in the column `gradient`, over a run's tiles."""
    _accumulate_product(program, gradient, program.repeat_scalar(1.0, 1), terms)


def _accumulate_product(program: Program, gradient: View, left: View, right: View) -> None:
    is_accumulated = Operand(TILE_INDEX)
    record_contraction(program, gradient, left, right, program.column_count, 1.0, is_accumulated)


def _require_layer(weight: Parameter, bias: Parameter, in_size: int) -> None:
    require_shape("weight", weight.values, weight.values.row_count, in_size)
    require_shape("bias", bias.values, weight.values.row_count)


def record_linear(
    program: Program,
    x: View,
    parameters: Sequence[Parameter],
    epilogue: Epilogue = _NO_EPILOGUE,
    is_saved: bool = False,
) -> tuple[View, BranchBackward]:
    """`x` must be saved. The backward pass excludes the epilogue."""
    weight, bias = parameters
    _require_layer(weight, bias, x.row_count)
    out = program.allocate(weight.values.row_count, is_saved=is_saved)
    record_product(program, out, weight.values, x, False, bias.values, *epilogue)

    def record_backward(d_out: View, addend: View | None = None) -> View:
        d_x = program.allocate(x.row_count)
        record_row_sums(program, bias.gradient, d_out)
        record_product(program, d_x, weight.values, d_out, True, addend=addend)
        _accumulate_product(program, weight.gradient, d_out, x)
        return d_x

    return out, record_backward


def record_mlp(
    program: Program,
    x: View,
    parameters: Sequence[Parameter],
    tanh: bool,
    epilogue: Epilogue = _NO_EPILOGUE,
) -> tuple[View, BranchBackward]:
    """`x` must be saved. The backward pass excludes the epilogue."""
    w_in, b_in, w_out, b_out = parameters
    hidden_size, (factor, addend) = w_in.values.row_count, epilogue
    _require_layer(w_in, b_in, x.row_count)
    _require_layer(w_out, b_out, hidden_size)
    out, chunks = program.allocate(w_out.values.row_count), []
    inputs = program.allocate(min(hidden_size, _MAX_HIDDEN_ROWS))
    for start in range(0, hidden_size, _MAX_HIDDEN_ROWS):
        chunk = inputs.at(0, 0, hidden_size - start)
        record_product(program, chunk, w_in.values.at(start), x, bias=b_in.values.at(start))
        hidden, derivatives = record_gelu(program, chunk, tanh)
        bias, previous = (None, out) if start else (b_out.values, addend)
        weights = w_out.values.at(0, start)
        record_product(program, out, weights, hidden, False, bias, factor, previous)
        chunks.append((start, hidden, derivatives))

    def record_backward(d_out: View, addend: View | None = None) -> View:
        d_x, d_inputs = program.allocate(x.row_count), program.allocate(inputs.row_count)
        record_row_sums(program, b_out.gradient, d_out)
        for start, hidden, derivatives in chunks:
            d_chunk, previous = d_inputs.at(0, 0, hidden.row_count), d_x if start else addend
            _accumulate_product(program, w_out.gradient.at(0, start), d_out, hidden)
            weights = w_out.values.at(0, start)
            record_product(program, d_chunk, weights, d_out, True, factor=derivatives)
            record_row_sums(program, b_in.gradient.at(start), d_chunk)
            record_product(program, d_x, w_in.values.at(start), d_chunk, True, addend=previous)
            _accumulate_product(program, w_in.gradient.at(start), d_chunk, x)
        return d_x

    return out, record_backward


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return apply_tiled(TiledOperation(record_linear, ()), x, weight, bias)


def mlp(x: Tensor, first: Affine, second: Affine, tanh: bool) -> Tensor:
    return apply_tiled(TiledOperation(record_mlp, (tanh,)), x, *first, *second)
