"""A narrow MLP block as one kernel in each direction. One program owns one tile of tokens."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.blocks import Residual
from trainables.ops.cuda.norm import load_norm
from trainables.ops.cuda.products import dot
from trainables.ops.cuda.residual import (
    FusedBlock,
    apply_first_layer,
    backpropagate_block_output,
    backpropagate_first_layer,
    backpropagate_second_layer,
    compute_branch_input,
    load_first_layer,
    load_second_bias,
    load_second_weight,
    store_block_input_gradient,
    store_block_output,
)
from trainables.ops.cuda.tiles import (
    compute_gelu,
    get_block_size,
    index_tile,
    launch,
    load_tile,
    make_dense,
)
from trainables.ops.reference import Affine


class MlpBlockTiles(NamedTuple):
    """Maximum block sizes and launch options."""

    tokens: int
    units: int
    warps: int
    plane_type: str


@triton.jit
def _locate_tile(token_count, C: tl.constexpr):
    run = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * C.block_tokens + tl.arange(0, C.block_tokens)
    tile = index_tile(tokens, token_count, 1, tl.arange(0, C.block_width), C.width, token_count)
    return run, run * C.width * token_count, tile


@triton.jit
def _mlp_block_kernel(
    x_ptr, sum_ptr, out_ptr, norm, first, second, dropout, token_count,
    C: tl.constexpr, TANH: tl.constexpr,
):  # fmt: skip
    run, start, tile = _locate_tile(token_count, C)
    x, norm = load_tile(x_ptr + start, tile), load_norm(norm, run, C.width, C.block_width)
    update = tl.zeros_like(x) + load_second_bias(second, run, C)
    y = compute_branch_input(x, norm, C)
    for first_unit in range(0, C.second_inputs, C.block_units):
        slab = first_unit + tl.arange(0, C.block_units), C.second_inputs
        layer = load_first_layer(first, run, slab, C)
        second_weight = load_second_weight(second, run, slab, C)
        hidden = compute_gelu(apply_first_layer(y, layer, C), TANH)[0]
        update += dot(hidden, second_weight, C.method)
    store_block_output(x, update, sum_ptr + start, out_ptr + start, tile, norm, dropout, run, C)


@triton.jit
def _mlp_block_backward_kernel(
    x_ptr, sum_ptr, out_grad_ptr, x_grad_ptr, norm_grads, first_grads, second_grads,
    norm, first, second, dropout, token_count, C: tl.constexpr, TANH: tl.constexpr,
):  # fmt: skip
    """The hidden layer is computed again from the input."""
    run, start, tile = _locate_tile(token_count, C)
    part = run * tl.num_programs(0) + tl.program_id(0)
    x, norm = load_tile(x_ptr + start, tile), load_norm(norm, run, C.width, C.block_width)
    sum_grad, update_grad = backpropagate_block_output(
        sum_ptr + start, out_grad_ptr + start, tile, norm, dropout, norm_grads, second_grads,
        run, part, C,
    )  # fmt: skip
    y, y_grad = compute_branch_input(x, norm, C), tl.zeros_like(x)
    for first_unit in range(0, C.second_inputs, C.block_units):
        slab = first_unit + tl.arange(0, C.block_units), C.second_inputs
        layer = load_first_layer(first, run, slab, C)
        second_weight = load_second_weight(second, run, slab, C)
        hidden, slopes = compute_gelu(apply_first_layer(y, layer, C), TANH)
        grad = slopes * backpropagate_second_layer(
            hidden, update_grad, second_weight, second_grads, part, slab, C
        )
        y_grad += backpropagate_first_layer(y, grad, layer[0], first_grads, part, slab, C)
    store_block_input_gradient(
        x, x_grad_ptr + start, tile, sum_grad, y_grad, norm, norm_grads, part, C
    )


class _MlpBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: FusedBlock, tiles: MlpBlockTiles, tanh: bool, x: Tensor, *_: Tensor
    ) -> Tensor:
        x, (run_count, _width, token_count) = make_dense(x), x.shape
        ctx.block, ctx.grid = (
            block,
            (triton.cdiv(token_count, block.config.block_tokens), run_count),
        )
        ctx.arguments = *block.arguments, token_count, block.config, tanh
        ctx.options = {"warps": tiles.warps}
        residual_sum, out = block.allocate_outputs(x)
        launch(_mlp_block_kernel, ctx.grid, x, residual_sum, out, *ctx.arguments, **ctx.options)
        ctx.save_for_backward(x, residual_sum)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, residual_sum = ctx.saved_tensors
        x_grad, (grads, grad_arguments) = (
            torch.empty_like(x),
            ctx.block.allocate_gradients(ctx.grid[0]),
        )
        launch(
            _mlp_block_backward_kernel, ctx.grid, x, residual_sum, make_dense(out_grad), x_grad,
            *grad_arguments, *ctx.arguments, **ctx.options,
        )  # fmt: skip
        return None, None, None, x_grad, *grads.get_autograd_results()


def mlp_block(
    tiles: MlpBlockTiles, x: Tensor, residual: Residual, first: Affine, second: Affine, tanh: bool
) -> Tensor:
    block_tokens = get_block_size(x.shape[2], tiles.tokens)
    block = FusedBlock(residual, (*first, *second), block_tokens, tiles.units, tiles.plane_type)
    return _MlpBlock.apply(block, tiles, tanh, x.float(), *block.parameters)
