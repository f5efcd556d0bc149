"""What the fused blocks share: the residual connection, its LayerNorm and dropout, and two layers.

Tiles are (tokens, channels). `tile` holds the offsets and the mask of a block's input within a run.
`units` are some of the outputs of the first layer, or of the inputs of the second.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.blocks import Residual
from trainables.ops.cuda.hashing import compute_dropout_scale, pass_dropout
from trainables.ops.cuda.norm import (
    backpropagate_normalize,
    normalize,
    pass_norm,
    store_column_sums,
)
from trainables.ops.cuda.tiles import (
    GradientOutputs,
    dot,
    get_block_size,
    get_dot_precision,
    index_tile,
    load_tile,
    offset_pointer,
    pass_parameter,
    store_tile,
)


@dataclass(frozen=True)
class BlockConfig:
    width: int
    first_outputs: int
    second_inputs: int
    norm_first: bool
    precision: str
    block_tokens: int
    block_width: int
    block_first_units: int
    block_units: int


@triton.jit
def load_branch_input(x_ptr, tile, norm, run, C: tl.constexpr):
    x = load_tile(x_ptr, tile)
    return normalize(x, norm, run, C.width) if C.norm_first else x


@triton.jit
def _index_first_weight(units, C: tl.constexpr):
    return index_tile(units, C.first_outputs, C.width, tl.arange(0, C.block_width), C.width, 1)


@triton.jit
def _index_second_weight(units, C: tl.constexpr):
    channels = tl.arange(0, C.block_width)
    return index_tile(units, C.second_inputs, 1, channels, C.width, C.second_inputs)


@triton.jit
def apply_first_layer(y, first, run, units, C: tl.constexpr):
    weight = load_tile(offset_pointer(first[0], run), _index_first_weight(units, C))
    bias = tl.load(offset_pointer(first[1], run) + units, units < C.first_outputs, 0.0)
    return dot(y, tl.trans(weight), None, C.precision) + bias[None, :]


@triton.jit
def add_second_layer(update, hidden, second, run, units, C: tl.constexpr):
    """Return `update` plus the part of the second layer's output that these units give."""
    weight = load_tile(offset_pointer(second[0], run), _index_second_weight(units, C))
    return dot(hidden, weight, update, C.precision)


@triton.jit
def store_block_output(
    x_ptr, sum_ptr, out_ptr, tile, update, second, norm, dropout, run, C: tl.constexpr
):
    """Add the bias and the input to `update`. A post-norm stores its input to `sum_ptr`."""
    channels = tl.arange(0, C.block_width)[None, :]
    update += tl.load(offset_pointer(second[1], run) + channels, channels < C.width, 0.0)
    if dropout is not None:
        update *= compute_dropout_scale(dropout, run, tile[0])
    out = load_tile(x_ptr, tile) + update
    if not C.norm_first:
        store_tile(sum_ptr, tile, out)
        out = normalize(out, norm, run, C.width)
    store_tile(out_ptr, tile, out)


@triton.jit
def backpropagate_block_output(
    sum_ptr, out_grad_ptr, tile, norm, dropout, norm_grads, second_grads, run, split, C:
    tl.constexpr
):  # fmt: skip
    """Return the gradients of the residual sum and of the second layer's output."""
    sum_grad = load_tile(out_grad_ptr, tile)
    if not C.norm_first:
        x = load_tile(sum_ptr, tile)
        sum_grad = backpropagate_normalize(x, sum_grad, norm, norm_grads, run, split, C.width)
    update_grad = sum_grad
    if dropout is not None:
        update_grad *= compute_dropout_scale(dropout, run, tile[0])
    store_column_sums(second_grads[1], split, tl.arange(0, C.block_width), C.width, update_grad)
    return sum_grad, update_grad


@triton.jit
def backpropagate_second_layer(
    hidden, update_grad, second, grads, run, split, units, C: tl.constexpr
):
    """Store one split of the weight's gradient, and return the gradient of `hidden`."""
    weight_tile = _index_second_weight(units, C)
    weight_grad = dot(tl.trans(hidden), update_grad, None, C.precision)
    store_tile(offset_pointer(grads[0], split), weight_tile, weight_grad)
    weight = load_tile(offset_pointer(second[0], run), weight_tile)
    return dot(update_grad, tl.trans(weight), None, C.precision)


@triton.jit
def backpropagate_first_layer(y_grad, y, grad, first, grads, run, split, units, C: tl.constexpr):
    """Store one split of the layer's gradients, and return `y_grad` plus these units' part."""
    weight_tile = _index_first_weight(units, C)
    weight_grad = dot(tl.trans(grad), y, None, C.precision)
    store_tile(offset_pointer(grads[0], split), weight_tile, weight_grad)
    store_column_sums(grads[1], split, units, C.first_outputs, grad)
    return dot(grad, load_tile(offset_pointer(first[0], run), weight_tile), y_grad, C.precision)


@triton.jit
def store_block_input_gradient(
    x_ptr, x_grad_ptr, tile, sum_grad, y_grad, norm, norm_grads, run, split, C: tl.constexpr
):  # fmt: skip
    if C.norm_first:
        x = load_tile(x_ptr, tile)
        y_grad = backpropagate_normalize(x, y_grad, norm, norm_grads, run, split, C.width)
    store_tile(x_grad_ptr, tile, sum_grad + y_grad)


class FusedBlock:
    """The launch arguments that a fused block's forward and backward kernels share."""

    def __init__(
        self, residual: Residual, layers: tuple[Tensor, ...], block_tokens: int, max_units: int
    ) -> None:
        """`layers` has the weight and the bias of the first layer, then of the second."""
        (_, first_outputs, width), second_inputs = layers[0].shape, layers[2].shape[2]
        self.parameters = (*residual.norm, *layers)
        self.config = BlockConfig(
            width, first_outputs, second_inputs, residual.norm_first, get_dot_precision(),
            block_tokens, get_block_size(width),
            get_block_size(first_outputs, max_units), get_block_size(second_inputs, max_units),
        )  # fmt: skip
        passed = tuple(map(pass_parameter, layers))
        norm = pass_norm(*residual.norm, residual.eps)
        self.arguments = norm, passed[:2], passed[2:], pass_dropout(residual.dropout)

    def allocate_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual sum, which only a post-norm stores, and the output."""
        return x if self.config.norm_first else torch.empty_like(x), torch.empty_like(x)

    def allocate_gradients(self, split_count: int) -> tuple[GradientOutputs, list[Any]]:
        """Return the buffers, and kernel arguments for those of the norm and of each layer."""
        grads = GradientOutputs(self.parameters, split_count)
        return grads, [tuple(grads.arguments[index : index + 2]) for index in (0, 2, 4)]
