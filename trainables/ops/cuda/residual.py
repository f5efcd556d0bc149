"""What the fused blocks share: the residual connection, its LayerNorm and dropout, and two layers.

Tiles are (tokens, channels). `tile` holds the offsets and the mask of a block's input within a run.
A slab is some outputs of the first layer, or inputs of the second, as (indices, exclusive limit).
Loads are separate from their uses, because the compiler moves no load across a barrier.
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
from trainables.ops.cuda.products import get_method, multiply, split, transpose
from trainables.ops.cuda.tiles import (
    GradientOutputs,
    get_block_size,
    index_tile,
    load_tile,
    load_vector,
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
    method: str
    block_tokens: int
    block_width: int
    block_first_units: int
    block_units: int


@triton.jit
def compute_branch_input(x, norm, C: tl.constexpr):
    """Return the first layer's input, split."""
    return split(normalize(x, norm, C.width) if C.norm_first else x, C.method)


@triton.jit
def _index_first_weight(slab, C: tl.constexpr):
    return index_tile(slab[0], slab[1], C.width, tl.arange(0, C.block_width), C.width, 1)


@triton.jit
def _index_second_weight(slab, C: tl.constexpr):
    channels = tl.arange(0, C.block_width)
    return index_tile(slab[0], slab[1], 1, channels, C.width, C.second_inputs)


@triton.jit
def load_first_layer(first, run, slab, C: tl.constexpr):
    weight = load_tile(offset_pointer(first[0], run), _index_first_weight(slab, C))
    return weight, load_vector(first[1], run, slab[0], slab[1])


@triton.jit
def load_second_weight(second, run, slab, C: tl.constexpr):
    return load_tile(offset_pointer(second[0], run), _index_second_weight(slab, C))


@triton.jit
def load_second_bias(second, run, C: tl.constexpr):
    return load_vector(second[1], run, tl.arange(0, C.block_width), C.width)


@triton.jit
def apply_first_layer(y, layer, C: tl.constexpr):
    return multiply(y, transpose(split(layer[0], C.method)), C.method) + layer[1]


@triton.jit
def store_block_output(x, update, sum_ptr, out_ptr, tile, norm, dropout, run, C: tl.constexpr):
    """Add the input to `update`. A post-norm stores its own input to `sum_ptr`."""
    if dropout is not None:
        update *= compute_dropout_scale(dropout, run, tile[0])
    out = x + update
    if not C.norm_first:
        store_tile(sum_ptr, tile, out)
        out = normalize(out, norm, C.width)
    store_tile(out_ptr, tile, out)


@triton.jit
def backpropagate_block_output(
    sum_ptr, out_grad_ptr, tile, norm, dropout, norm_grads, second_grads, run, part,
    C: tl.constexpr,
):  # fmt: skip
    """Return the gradient of the residual sum, and that of the second layer's output, split."""
    sum_grad = load_tile(out_grad_ptr, tile)
    if not C.norm_first:
        x = load_tile(sum_ptr, tile)
        sum_grad = backpropagate_normalize(x, sum_grad, norm, norm_grads, part, C.width)
    update_grad = sum_grad
    if dropout is not None:
        update_grad *= compute_dropout_scale(dropout, run, tile[0])
    store_column_sums(second_grads[1], part, tl.arange(0, C.block_width), C.width, update_grad)
    return sum_grad, split(update_grad, C.method)


@triton.jit
def backpropagate_second_layer(hidden, update_grad, weight, grads, part, slab, C: tl.constexpr):
    """Store one partial sum of the weight's gradient, and return the gradient of `hidden`."""
    weight_grad = multiply(transpose(split(hidden, C.method)), update_grad, C.method)
    store_tile(offset_pointer(grads[0], part), _index_second_weight(slab, C), weight_grad)
    return multiply(update_grad, transpose(split(weight, C.method)), C.method)


@triton.jit
def backpropagate_first_layer(y, grad, weight, grads, part, slab, C: tl.constexpr):
    """Store one partial sum of the layer's gradients, and return this slab's term of y's."""
    store_column_sums(grads[1], part, slab[0], slab[1], grad)
    factor = split(grad, C.method)
    weight_grad = multiply(transpose(factor), y, C.method)
    store_tile(offset_pointer(grads[0], part), _index_first_weight(slab, C), weight_grad)
    return multiply(factor, split(weight, C.method), C.method)


@triton.jit
def store_block_input_gradient(
    x, x_grad_ptr, tile, sum_grad, y_grad, norm, norm_grads, part, C: tl.constexpr
):
    if C.norm_first:
        y_grad = backpropagate_normalize(x, y_grad, norm, norm_grads, part, C.width)
    store_tile(x_grad_ptr, tile, sum_grad + y_grad)


class FusedBlock:
    """The launch arguments that a fused block's forward and backward kernels share."""

    def __init__(
        self,
        residual: Residual,
        layers: tuple[Tensor, ...],
        block_tokens: int,
        max_units: int,
        plane_type: str,
    ) -> None:
        """`layers` has the weight and the bias of the first layer, then of the second."""
        (_, first_outputs, width), second_inputs = layers[0].shape, layers[2].shape[2]
        self.parameters = (*residual.norm, *layers)
        self.config = BlockConfig(
            width, first_outputs, second_inputs, residual.norm_first, get_method(plane_type),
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
