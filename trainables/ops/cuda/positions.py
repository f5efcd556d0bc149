"""Learned positions: one launch adds them, and one writes the table's gradient."""

from typing import Any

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

_BLOCK_CHANNELS, _BLOCK_POSITIONS, _SEQUENCES = 16, 32, 4


@triton.jit
def _positions_kernel(
    x_ptr, out_ptr, table, width, position_count, length, token_count,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_POSITIONS: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """Write x + table. Without `out_ptr`, write the sum of x's sequences to `table` instead.

    The grid is (tiles of the table, groups of sequences, runs).
    """
    run, channel_blocks = tl.program_id(2).to(tl.int64), tl.cdiv(width, BLOCK_CHANNELS)
    channels = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    positions = tl.program_id(0) // channel_blocks * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)
    table_tile = index_tile(positions, position_count, width, channels, width, 1)
    start = run * width * token_count
    tiles, sequences = (), ()
    for index in tl.static_range(SEQUENCES):
        first = (tl.program_id(1) * SEQUENCES + index) * length
        end = tl.minimum(first + length, token_count)
        tiles += (index_tile(first + positions, end, 1, channels, width, token_count),)
        sequences += (load_tile(x_ptr + start, tiles[index]).to(tl.float32),)
    if out_ptr is None:
        total = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
        for index in tl.static_range(SEQUENCES):
            total += sequences[index]
        split = run * tl.num_programs(1) + tl.program_id(1)
        store_tile(offset_pointer(table, split), table_tile, total)
    else:
        values = load_tile(offset_pointer(table, run), table_tile)
        for index in tl.static_range(SEQUENCES):
            store_tile(out_ptr + start, tiles[index], sequences[index] + values)


class _AddPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, length: int) -> Tensor:
        (run_count, width, token_count), position_count = x.shape, table.shape[1]
        tile_count = triton.cdiv(width, _BLOCK_CHANNELS) * triton.cdiv(
            position_count, _BLOCK_POSITIONS
        )
        ctx.grid = tile_count, triton.cdiv(token_count, _SEQUENCES * length), run_count
        blocks = _BLOCK_CHANNELS, _BLOCK_POSITIONS, _SEQUENCES
        ctx.table, ctx.sizes = table, (width, position_count, length, token_count, *blocks)
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch(_positions_kernel, ctx.grid, make_dense(x), out, pass_parameter(table), *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        out_grad, grads = make_dense(out_grad), GradientOutputs([ctx.table], ctx.grid[1])
        launch(_positions_kernel, ctx.grid, out_grad, None, *grads.arguments, *ctx.sizes)
        return out_grad, *grads.get_autograd_results(), None


def add_positions(x: Tensor, table: Tensor, length: int) -> Tensor:
    return _AddPositions.apply(x, table, length)
