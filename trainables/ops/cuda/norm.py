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
    load_vector,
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
def load_norm(norm, run, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    """Return the (gain, bias, eps) of one run. `norm` is from `pass_norm`."""
    channels = tl.arange(0, BLOCK_WIDTH)
    gain = load_vector(norm[0], run, channels, WIDTH)
    return gain, load_vector(norm[1], run, channels, WIDTH), norm[2]


@triton.jit
def _standardize(x, eps, WIDTH: tl.constexpr):
    """Return the standardized x, and 1 / std."""
    channels = tl.arange(0, x.shape[1])[None, :]
    centered = tl.where(channels < WIDTH, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    variance = tl.sum(centered * centered, 1, keep_dims=True) / WIDTH
    # variance * 0 turns an overflow into NaN, as in torch, and not into zeros.
    inverse_std = tl.rsqrt(variance + eps) + variance * 0
    return centered * inverse_std, inverse_std


@triton.jit
def normalize(x, norm, WIDTH: tl.constexpr):
    return _standardize(x, norm[2], WIDTH)[0] * norm[0] + norm[1]


@triton.jit
def store_column_sums(grad, split, columns, column_count, values):
    tl.store(offset_pointer(grad, split) + columns, tl.sum(values, 0), columns < column_count)


@triton.jit
def backpropagate_normalize(x, out_grad, norm, norm_grads, split, WIDTH: tl.constexpr):
    """Store one split of the gradients of the gain and the bias, and return that of x."""
    channels = tl.arange(0, x.shape[1])
    unit, inverse_std = _standardize(x, norm[2], WIDTH)
    store_column_sums(norm_grads[0], split, channels, WIDTH, out_grad * unit)
    store_column_sums(norm_grads[1], split, channels, WIDTH, out_grad)
    unit_grad = out_grad * norm[0]
    mean = tl.sum(unit_grad, 1, keep_dims=True) / WIDTH
    projection = tl.sum(unit_grad * unit, 1, keep_dims=True) / WIDTH
    x_grad = (unit_grad - mean - unit * projection) * inverse_std
    return tl.where(channels[None, :] < WIDTH, x_grad, 0.0)


@triton.jit
def _layer_norm_kernel(
    x_ptr, out_ptr, norm, out_grad_ptr, skip_grad_ptr, norm_grads, token_count,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
):  # fmt: skip
    """Write the output, or the gradient of x if `out_grad_ptr` is given."""
    run = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    tile = index_tile(tokens, token_count, 1, tl.arange(0, BLOCK_WIDTH), WIDTH, token_count)
    start = run * WIDTH * token_count
    x = load_tile(x_ptr + start, tile).to(tl.float32)
    norm = load_norm(norm, run, WIDTH, BLOCK_WIDTH)
    if out_grad_ptr is None:
        out = normalize(x, norm, WIDTH)
    else:
        split = run * tl.num_programs(0) + tl.program_id(0)
        out_grad = load_tile(out_grad_ptr + start, tile).to(tl.float32)
        out = backpropagate_normalize(x, out_grad, norm, norm_grads, split, WIDTH)
        if skip_grad_ptr is not None:
            out += load_tile(skip_grad_ptr + start, tile)
    store_tile(out_ptr + start, tile, out)


def pass_norm(gain: Tensor, bias: Tensor, eps: float) -> tuple[Any, ...]:
    return pass_parameter(gain), pass_parameter(bias), eps


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiles: NormTiles, x: Tensor, gain: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        dense, (run_count, width, token_count) = make_dense(x), x.shape
        block_width = triton.next_power_of_2(width)
        block_tokens = max(1, min(64, tiles.size // block_width))
        ctx.grid = triton.cdiv(token_count, block_tokens), run_count
        ctx.sizes = token_count, width, block_width, block_tokens
        ctx.warps, ctx.norm = tiles.warps, (gain, bias, eps)
        ctx.save_for_backward(dense)
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch(
            _layer_norm_kernel, ctx.grid, dense, out, pass_norm(*ctx.norm), None, None, None,
            *ctx.sizes, warps=ctx.warps,
        )  # fmt: skip
        return out, x

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, skip_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (x,), grads = ctx.saved_tensors, GradientOutputs(ctx.norm[:2], ctx.grid[0])
        x_grad = torch.empty_like(x)
        launch(
            _layer_norm_kernel, ctx.grid, x, x_grad, pass_norm(*ctx.norm), make_dense(out_grad),
            None if skip_grad is None else make_dense(skip_grad), tuple(grads.arguments),
            *ctx.sizes, warps=ctx.warps,
        )  # fmt: skip
        return None, x_grad, *grads.get_autograd_results(), None


def layer_norm(
    tiles: NormTiles, x: Tensor, gain: Tensor, bias: Tensor, eps: float, returns_input: bool = False
) -> Any:
    """`chained_blocks.py` describes `returns_input`."""
    out, skip = _LayerNorm.apply(tiles, x, gain, bias, eps)
    return (out, skip) if returns_input else out
