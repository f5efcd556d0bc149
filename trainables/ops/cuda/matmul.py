"""The batched matrix product of linear layers and their gradients, with fused epilogues."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.products import dot, get_method
from trainables.ops.cuda.tiles import (
    Strided,
    compute_gelu,
    get_block_size,
    index_tile,
    launch,
    load_tile,
    make_dense,
    offset_pointer,
    store_tile,
)
from trainables.ops.cuda.update import UNALIGNED_SETTINGS, load_state, store_updated_state


class MatmulTiles(NamedTuple):
    """Maximum block sizes and launch options."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    plane_type: str
    transposed: bool = False
    """Compute the transposed product. A TF32 `wgmma` prefers a right factor contiguous in depth."""
    max_registers: int | None = None
    """For each thread. The epilogue would otherwise take enough to halve the occupancy."""
    adam: Literal["prefetch", "load", "skip"] = "prefetch"
    """How a weight's gradient gets Adam's state: before the product, which overlaps the loads but
    takes registers, or after it. With `skip` it stores the gradient for the optimizer's kernel."""


@dataclass(frozen=True)
class _Config:
    method: str
    epilogue: str
    block_rows: int
    block_columns: int
    block_depth: int
    has_whole_blocks: bool
    transposed: bool
    prefetches_state: bool


@triton.jit
def _index_block(
    rows, row_count, row_stride, columns, column_count, column_stride, C: tl.constexpr
):
    offsets, mask = index_tile(rows, row_count, row_stride, columns, column_count, column_stride)
    if C.has_whole_blocks:  # Masks would take a fifth of the registers.
        mask = tl.full(offsets.shape, 1, tl.int1)
    return offsets, mask


@triton.jit
def _load_factors(a, b, first, end, C: tl.constexpr):
    """A factor is (pointer, indices, their limit, their stride, the depth's stride)."""
    if C.transposed:
        a, b = b, a
    inner = tl.arange(0, C.block_depth)
    left_tile = _index_block(a[1], a[2], a[3], inner, end - first, a[4], C)
    right_tile = _index_block(inner, end - first, b[4], b[1], b[2], b[3], C)
    return load_tile(a[0] + first * a[4], left_tile), load_tile(b[0] + first * b[4], right_tile)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED_SETTINGS)
def _matmul_kernel(
    a, b, out, bias, row_sums, slopes_ptr, addend_ptr,
    state, lr_ptr, decay_ptr, step_ptr, constants, decay_mask_ptr,
    row_count, column_count, depth, split_size, C: tl.constexpr,
):  # fmt: skip
    """The grid is (output tiles, splits of the depth, runs)."""
    run, row_blocks = tl.program_id(2).to(tl.int64), tl.cdiv(row_count, C.block_rows)
    split = run * tl.num_programs(1) + tl.program_id(1)
    column_block = tl.program_id(0) // row_blocks
    rows = tl.program_id(0) % row_blocks * C.block_rows + tl.arange(0, C.block_rows)
    columns = column_block * C.block_columns + tl.arange(0, C.block_columns)
    a_factor = offset_pointer(a, run), rows, row_count, a[2], a[3]
    b_factor = offset_pointer(b, run), columns, column_count, b[3], b[2]
    first = tl.program_id(1) * split_size
    end = tl.minimum(first + split_size, depth)
    tile = _index_block(rows, row_count, column_count, columns, column_count, 1, C)
    if C.prefetches_state:
        values = load_state(state, run, tile[0], tile[1])
    if C.transposed:
        result = tl.zeros((C.block_columns, C.block_rows), tl.float32)
    else:
        result = tl.zeros((C.block_rows, C.block_columns), tl.float32)
    a_sums = tl.zeros((C.block_rows, C.block_depth), tl.float32)
    for block in range(tl.cdiv(end - first, C.block_depth)):
        left, right = _load_factors(a_factor, b_factor, first + block * C.block_depth, end, C)
        result += dot(left, right, C.method)
        if row_sums is not None:
            a_sums += (tl.trans(right) if C.transposed else left).to(tl.float32)
    if C.transposed:
        result = tl.trans(result)
    if row_sums is not None:
        mask = rows < tl.where(column_block == 0, row_count, 0)
        tl.store(offset_pointer(row_sums, split) + rows, tl.sum(a_sums, 1), mask)
    if bias is not None:
        result += tl.load(offset_pointer(bias, run) + rows, rows < row_count, 0.0)[:, None]
    if C.epilogue == "multiply":
        result *= load_tile(slopes_ptr + split * out[1], tile).to(tl.float32)
    elif C.epilogue != "none":
        result, slopes = compute_gelu(result, C.epilogue == "gelu_tanh")
        store_tile(slopes_ptr + split * out[1], tile, slopes)
    if addend_ptr is not None:
        result += load_tile(addend_ptr + split * out[1], tile).to(tl.float32)
    if state is None:
        store_tile(offset_pointer(out, split), tile, result)
    else:
        if not C.prefetches_state:
            values = load_state(state, run, tile[0], tile[1])
        decay_mask = 1.0 if decay_mask_ptr is None else tl.load(decay_mask_ptr)
        settings = lr_ptr, decay_ptr, step_ptr, constants
        store_updated_state(state, run, tile[0], tile[1], values, result, decay_mask, settings)


def count_output_tiles(row_count: int, column_count: int, tiles: MatmulTiles) -> int:
    row_blocks = triton.cdiv(row_count, get_block_size(row_count, tiles.rows))
    return int(row_blocks * triton.cdiv(column_count, get_block_size(column_count, tiles.columns)))


def launch_matmul(
    a: Tensor,
    b: Tensor,
    out: Strided,
    tiles: MatmulTiles,
    precision: str,
    bias: Strided | None = None,
    row_sums: Strided | None = None,
    epilogue: str = "none",
    slopes: Tensor | None = None,
    addend: Tensor | None = None,
    split_size: int | None = None,
    update: tuple[Any, ...] | None = None,
) -> None:
    """Write a @ b + bias + addend to `out`, and the sum of each row of `a` to `row_sums`.

    The epilogues `gelu` and `gelu_tanh` write the derivative to `slopes`; `multiply` reads it.
    With `split_size`, a multiple of 64, each such span of the depth has an output of its own.
    With `update`, which is Adam's state, settings and decay mask, the product is its gradient.
    """
    (run_count, row_count, depth), column_count = a.shape, b.shape[2]
    split_size = split_size or 64 * triton.cdiv(depth, 64)
    blocks = list(map(get_block_size, (row_count, column_count, depth), tiles[:3]))
    grid = count_output_tiles(row_count, column_count, tiles), triton.cdiv(depth, split_size)
    has_whole_blocks = not (row_count % blocks[0] or column_count % blocks[1] or depth % blocks[2])
    method = get_method(tiles.plane_type, precision)
    prefetches_state = update is not None and tiles.adam == "prefetch"
    config = _Config(
        method, epilogue, blocks[0], blocks[1], blocks[2], has_whole_blocks, tiles.transposed,
        prefetches_state,
    )  # fmt: skip
    launch(
        _matmul_kernel, (*grid, run_count), (a, *a.stride()), (b, *b.stride()), out, bias, row_sums,
        slopes, None if addend is None else make_dense(addend), *update or 6 * [None],
        row_count, column_count, depth, split_size, config, warps=tiles.warps, stages=tiles.stages,
        max_registers=tiles.max_registers,
    )  # fmt: skip
