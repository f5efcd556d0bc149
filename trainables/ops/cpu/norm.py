"""LayerNorm over the channels of a tile."""

from collections.abc import Sequence

from torch import Tensor

from trainables.ops.cpu.dense import BranchBackward, record_row_sums, require_shape
from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import STRIP, Matrix, broadcast_column, load, prefetch, store
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.simd import fma, sqrt, zeros
from trainables.ops.cpu.tiling import Parameter, TiledOperation, apply_tiled

_WORK_PER_ELEMENT = 64
"""The cost of one element, in multiply-adds of a matrix product."""


@Routine
def _normalize(
    out: Matrix,
    saved: Matrix,
    x: Matrix,
    gain: Matrix,
    bias: Matrix,
    eps: float,
    row_count: int,
    column_count: int,
) -> None:
    """Write to `saved` the standardised `x`, and then a row of inverse standard deviations."""
    for t in range(0, column_count, STRIP):
        mean = variance = zeros(1, 2)
        for row in range(row_count):
            mean += load(x, row, t, 1, 2)
        mean = mean / row_count
        for row in range(row_count):
            centred = load(x, row, t, 1, 2) - mean
            variance = fma(centred, centred, variance)
        # Adding variance * 0 turns an overflow into NaN, as in torch, instead of zeros.
        inverse_std = fma(variance, 0.0, 1.0) / sqrt(fma(variance, 1 / row_count, eps))
        store(saved, row_count, t, inverse_std)
        for row in range(row_count):
            prefetch(saved, row, t + 2 * STRIP, 1)
            prefetch(out, row, t + 2 * STRIP, 1)
            x_hat = (load(x, row, t, 1, 2) - mean) * inverse_std
            scale, shift = broadcast_column(gain, row, 0, 1), broadcast_column(bias, row, 0, 1)
            store(saved, row, t, x_hat)
            store(out, row, t, fma(x_hat, scale, shift))


@Routine
def _normalize_backward(
    d_x: Matrix,
    d_gain_terms: Matrix,
    d_out: Matrix,
    addend: Matrix,
    saved: Matrix,
    gain: Matrix,
    row_count: int,
    column_count: int,
) -> None:
    for t in range(0, column_count, STRIP):
        d_mean = d_scale = zeros(1, 2)
        for row in range(row_count):
            prefetch(saved, row, t + 2 * STRIP, 1)
            grad, scale = load(d_out, row, t, 1, 2), broadcast_column(gain, row, 0, 1)
            term = grad * load(saved, row, t, 1, 2)
            store(d_gain_terms, row, t, term)
            d_mean, d_scale = fma(grad, scale, d_mean), fma(term, scale, d_scale)
        d_mean, d_scale = d_mean * (1 / row_count), d_scale * (1 / row_count)
        inverse_std = load(saved, row_count, t, 1, 2)
        for row in range(row_count):
            grad = load(d_out, row, t, 1, 2) * broadcast_column(gain, row, 0, 1)
            grad = (grad - fma(load(saved, row, t, 1, 2), d_scale, d_mean)) * inverse_std
            if addend.address:
                grad += load(addend, row, t, 1, 2)
            store(d_x, row, t, grad)


def record_layer_norm(
    program: Program, x: View, parameters: Sequence[Parameter], eps: float, is_saved: bool = False
) -> tuple[View, BranchBackward]:
    """The result overwrites `x`, unless it is to be saved."""
    (gain, bias), shape = parameters, (x.row_count, program.column_count)
    require_shape("gain", gain.values, x.row_count)
    require_shape("bias", bias.values, x.row_count)
    out = program.allocate(x.row_count, is_saved=True) if is_saved else x
    saved = program.allocate(x.row_count + 1, is_saved=True)
    program.call(_normalize, out, saved, x, gain.values, bias.values, float(eps), *shape)

    def record_backward(d_out: View, addend: View | None = None) -> View:
        d_x, terms = program.allocate(x.row_count), program.allocate(x.row_count)
        program.call(_normalize_backward, d_x, terms, d_out, addend, saved, gain.values, *shape)
        record_row_sums(program, gain.gradient, terms)
        record_row_sums(program, bias.gradient, d_out)
        return d_x

    return out, record_backward


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    work = _WORK_PER_ELEMENT * x.shape[1]
    operation = TiledOperation(record_layer_norm, (eps,), work_per_token=work, saves_input=False)
    return apply_tiled(operation, x, gain, bias)
