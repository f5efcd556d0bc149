"""Trains a small ReLU network for thousands of steps within the L1 cache.

The kernel vectorises along hidden units.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainables.ops.cpu.adam import apply_adam, compute_adam_scales
from trainables.ops.cpu.jit import kernel
from trainables.ops.cpu.memory import (
    STRIP,
    Matrix,
    broadcast_column,
    broadcast_row,
    get_matrix,
    get_pointer,
    load,
    store,
)
from trainables.ops.cpu.simd import WIDTH, fma, inlined, maximum, select_less, sum_lanes, zeros
from trainables.ops.parameters import round_up
from trainables.ops.reference import AdamConfig

_ADAM = AdamConfig()
# A dead unit's moments would decay into denormals, which are slow. This negligible weight
# decay prevents that, and leaves the zero weights of the padding unchanged.
_WEIGHT_DECAY = 1e-14
_HEIGHT = 5
"""The rows that a product computes at once. Its buffers are padded to a multiple of this."""


@inlined
def _forward(weights: Matrix, rows: Matrix, hidden: Matrix, outputs: Matrix, shape: Any) -> None:
    """Write `hidden` and `outputs`. Each strip of `weights` has d inner rows and one outer row."""
    strip_count, row_count, d = shape
    for strip in range(strip_count):
        first = strip * (d + 1)
        for row in range(0, row_count, _HEIGHT):
            sums = zeros(_HEIGHT, 2)
            for c in range(d):
                inputs = broadcast_column(rows, row, c, _HEIGHT)
                sums = fma(inputs, load(weights, first + c, 0, 1, 2), sums)
            activations, outer = maximum(0.0, sums), load(weights, first + d, 0, 1, 2)
            store(hidden, strip * row_count + row, 0, activations)
            sums = load(outputs, row, 0, _HEIGHT, 2) if strip else zeros(_HEIGHT, 2)
            store(outputs, row, 0, fma(activations, outer, sums))


@inlined
def _sum_row(matrix: Matrix, row: int) -> Any:
    return sum_lanes(load(matrix, row, 0, 1, 1) + load(matrix, row, WIDTH, 1, 1))


@inlined
def _update_row(state: Any, row: int, grad: Any, optimizer: Any) -> None:
    (weights, exp_avg, exp_avg_sq), (is_adam, lr, scales) = state, optimizer
    weight = load(weights, row, 0, 1, 2)
    avg, avg_sq = load(exp_avg, row, 0, 1, 2), load(exp_avg_sq, row, 0, 1, 2)
    grad = fma(weight, _WEIGHT_DECAY, grad)
    adam_weight, avg, avg_sq = apply_adam(weight, grad, avg, avg_sq, scales, _ADAM)
    # Use a lanewise select: a branch here doubles the time of the fit.
    store(weights, row, 0, select_less(0.0, is_adam, adam_weight, fma(grad, -lr, weight)))
    store(exp_avg, row, 0, avg)
    store(exp_avg_sq, row, 0, avg_sq)


@kernel
def _fit_kernel(
    prompts: Any, initial: Any, has_bias: bool, batches: Any, lr: float, is_adam: bool, buffers: Any
) -> None:
    """The last row of `initial` has the output bias in every lane."""
    (x, y, queries, out), (step_count, batch_size) = prompts, batches.shape
    state_array, row_array, hidden_array, strip_arrays = buffers
    (row_count, _), d, bias_row = row_array.shape, x.shape[2], len(initial) - 1
    shape = strip_count, _, _ = bias_row // (d + 1), row_count, d
    weights, exp_avg = get_matrix(state_array[0], STRIP), get_matrix(state_array[1], STRIP)
    state = weights, exp_avg, get_matrix(state_array[2], STRIP)
    rows, hidden = get_matrix(row_array, row_array.shape[1]), get_matrix(hidden_array, STRIP)
    outputs, d_hidden = get_matrix(strip_arrays[0], STRIP), get_matrix(strip_arrays[1], STRIP)
    d_inner, errors = get_matrix(strip_arrays[2], STRIP), np.empty(batch_size, np.float32)
    for prompt in range(len(x)):
        for row in range(len(initial)):
            store(weights, row, 0, load(get_matrix(initial, STRIP), row, 0, 1, 2))
            store(state[1], row, 0, zeros(1, 2))
            store(state[2], row, 0, zeros(1, 2))
        for step in range(step_count):
            for b in range(batch_size):
                source, target = x[prompt, batches[step, b]], get_pointer(rows, b, 0)
                for c in range(d):
                    target[c] = source[c]
            _forward(weights, rows, hidden, outputs, shape)
            d_bias = zeros(1, 2)
            for b in range(batch_size):
                predicted = _sum_row(outputs, b) + state_array[0, bias_row, 0]
                errors[b] = 2 * (predicted - y[prompt, batches[step, b]]) / batch_size
                d_bias += errors[b]
            optimizer = is_adam, lr, compute_adam_scales(lr, step + 1, _ADAM)
            for strip in range(strip_count):
                first = strip * (d + 1)
                outer, d_outer = load(weights, first + d, 0, 1, 2), zeros(1, 2)
                for b in range(batch_size):
                    activation = load(hidden, strip * row_count + b, 0, 1, 2)
                    d_outer = fma(activation, errors[b], d_outer)
                    store(d_hidden, b, 0, select_less(0.0, activation, outer * errors[b], 0.0))
                for c in range(0, d, _HEIGHT):
                    sums = zeros(_HEIGHT, 2)
                    for b in range(batch_size):
                        inputs = broadcast_row(rows, b, c, _HEIGHT)
                        sums = fma(inputs, load(d_hidden, b, 0, 1, 2), sums)
                    store(d_inner, c, 0, sums)
                for c in range(d):
                    _update_row(state, first + c, load(d_inner, c, 0, 1, 2), optimizer)
                _update_row(state, first + d, d_outer, optimizer)
            if has_bias:
                _update_row(state, bias_row, d_bias, optimizer)
        for c in range(d):
            row_array[0, c] = queries[prompt, c]
        _forward(weights, rows, hidden, outputs, shape)
        out[prompt] = _sum_row(outputs, 0) + state_array[0, bias_row, 0]


def fit_and_predict(
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    initial: tuple[Tensor, Tensor],
    batches: Tensor,
    lr: float,
    is_adam: bool,
) -> Tensor:
    """Return each prompt's prediction at its query, after training from `initial` on the MSE."""
    inner, outer = initial
    (d, unit_count), out = inner.shape, x.new_empty(len(x))
    units = pad(torch.cat([inner, outer[None, :unit_count]]), (0, -unit_count % STRIP))
    strips = units.unflatten(1, (-1, STRIP)).transpose(0, 1)
    weights = torch.cat([strips.flatten(0, 1), outer[unit_count:].sum().expand(1, STRIP)])
    row_count, column_count = round_up(batches.shape[1], _HEIGHT), round_up(d, _HEIGHT)
    buffer_shapes = (
        (3, *weights.shape),
        (row_count, column_count),
        (len(strips) * row_count, STRIP),
        (3, max(row_count, column_count), STRIP),
    )
    buffers = tuple(x.new_zeros(shape).numpy() for shape in buffer_shapes)
    prompts = tuple(tensor.contiguous().numpy() for tensor in (x, y, queries, out))
    has_bias, indices = len(outer) > unit_count, batches.contiguous().numpy()
    _fit_kernel(prompts, weights.numpy(), has_bias, indices, lr, is_adam, buffers)
    return out
