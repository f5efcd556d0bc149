"""LayerNorm on (tokens, channels) tiles: the device functions, and the standalone operation."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.tiles import (
    GradientOutputs,
    index_tile,
    launch,
    load_tile,
    make_dense,
    offset_pointer,
    pass_parameter,
    store_tile,
)


class NormTiles(NamedTuple):
    size: int
    """Elements in a tile, which holds every channel of its tokens."""
    warps: int


@triton.jit
def _standardize(x, norm, run, WIDTH: tl.constexpr):
    """Return the standardized x, 1 / std and the gain. `norm` is (gain, bias, eps)."""
    channels = tl.arange(0, x.shape[1])[None, :]
    centered = tl.where(channels < WIDTH, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    variance = tl.sum(centered * centered, 1, keep_dims=True) / WIDTH
    # variance * 0 turns an overflow into NaN, as in torch, and not into zeros.
    inverse_std = tl.rsqrt(variance + norm[2]) + variance * 0
    gain = tl.load(offset_pointer(norm[0], run) + channels, channels < WIDTH, 0.0)
    return centered * inverse_std, inverse_std, gain


@triton.jit
def normalize(x, norm, run, WIDTH: tl.constexpr):
    channels = tl.arange(0, x.shape[1])[None, :]
    unit, _, gain = _standardize(x, norm, run, WIDTH)
    return unit * gain + tl.load(offset_pointer(norm[1], run) + channels, channels < WIDTH, 0.0)


@triton.jit
def store_column_sums(grad, split, columns, column_count, values):
    tl.store(offset_pointer(grad, split) + columns, tl.sum(values, 0), columns < column_count)


@triton.jit
def backpropagate_normalize(x, out_grad, norm, norm_grads, run, split, WIDTH: tl.constexpr):
    """Store one split of the gradients of the gain and the bias, and return that of x."""
    channels = tl.arange(0, x.shape[1])
    unit, inverse_std, gain = _standardize(x, norm, run, WIDTH)
    store_column_sums(norm_grads[0], split, channels, WIDTH, out_grad * unit)
    store_column_sums(norm_grads[1], split, channels, WIDTH, out_grad)
    unit_grad = out_grad * gain
    mean = tl.sum(unit_grad, 1, keep_dims=True) / WIDTH
    projection = tl.sum(unit_grad * unit, 1, keep_dims=True) / WIDTH
    x_grad = (unit_grad - mean - unit * projection) * inverse_std
    return tl.where(channels[None, :] < WIDTH, x_grad, 0.0)


@triton.jit
def _layer_norm_kernel(
    x_ptr, out_ptr, norm, out_grad_ptr, norm_grads, token_count,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
):  # fmt: skip
    """Write the output, or the gradient of x if `out_grad_ptr` is given."""
    run = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    tile = index_tile(tokens, token_count, 1, tl.arange(0, BLOCK_WIDTH), WIDTH, token_count)
    start = run * WIDTH * token_count
    x = load_tile(x_ptr + start, tile).to(tl.float32)
    if out_grad_ptr is None:
        out = normalize(x, norm, run, WIDTH)
    else:
        split = run * tl.num_programs(0) + tl.program_id(0)
        out_grad = load_tile(out_grad_ptr + start, tile)
        out = backpropagate_normalize(x, out_grad, norm, norm_grads, run, split, WIDTH)
    store_tile(out_ptr + start, tile, out)


def pass_norm(gain: Tensor, bias: Tensor, eps: float) -> tuple[Any, ...]:
    return pass_parameter(gain), pass_parameter(bias), eps


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiles: NormTiles, x: Tensor, gain: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        x, (run_count, width, token_count) = make_dense(x), x.shape
        block_width = triton.next_power_of_2(width)
        block_tokens = max(1, min(64, tiles.size // block_width))
        ctx.grid = triton.cdiv(token_count, block_tokens), run_count
        ctx.sizes = token_count, width, block_width, block_tokens
        ctx.warps, ctx.norm = tiles.warps, (gain, bias, eps)
        ctx.save_for_backward(x)
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch(
            _layer_norm_kernel,
            ctx.grid,
            x,
            out,
            pass_norm(*ctx.norm),
            None,
            None,
            *ctx.sizes,
            warps=ctx.warps,
        )
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), grads = ctx.saved_tensors, GradientOutputs(ctx.norm[:2], ctx.grid[0])
        x_grad = x.new_empty(x.shape)
        launch(
        _layer_norm_kernel, ctx.grid, x, x_grad, pass_norm(*ctx.norm), make_dense(out_grad),
        tuple(grads.arguments),
            *ctx.sizes, warps=ctx.warps,
        )  # fmt: skip
        return None, x_grad, *grads.get_autograd_results(), None


def layer_norm(tiles: NormTiles, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _LayerNorm.apply(tiles, x, gain, bias, eps)
