"""A narrow attention block as one kernel in each direction. One program owns one sequence.

Its phases exchange values through a workspace in global memory, which stays in cache. A sequence's
workspace is (channels, padded length), so every access is aligned whatever the length.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.blocks import Residual
from trainables.ops.cuda.hashing import pass_dropout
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
from trainables.ops.cuda.softmax import (
    AttentionConfig,
    AttentionTiles,
    attend_tile,
    backpropagate_keys,
    backpropagate_queries,
)
from trainables.ops.cuda.tiles import (
    get_block_size,
    index_tile,
    launch,
    load_tile,
    make_dense,
    store_tile,
)
from trainables.ops.operations import Dropout
from trainables.ops.parameters import round_up
from trainables.ops.reference import Affine


class AttentionBlockTiles(NamedTuple):
    """Maximum block sizes of the linear layers, and the tiles of the attention between them."""

    tokens: int
    units: int
    attention: AttentionTiles


@triton.jit
def _locate_sequence(length, padded_length, C: tl.constexpr):
    """Return the run, its offset in the input, and the sequence as `softmax.py` describes it."""
    run = tl.program_id(1).to(tl.int64)
    start = run * C.width * tl.num_programs(0) * length
    return run, start, (padded_length, padded_length, length, run, tl.program_id(0))


@triton.jit
def _split_workspace(ptr, sequence, C: tl.constexpr, A: tl.constexpr):
    """Return pointers to qkv, the attention's output and one statistic for each head."""
    stride = sequence[0]
    ptr += (sequence[3] * tl.num_programs(0) + sequence[4]) * (4 * C.width + A.heads) * stride
    return ptr, ptr + 3 * C.width * stride, ptr + 4 * C.width * stride


@triton.jit
def _index_tokens(first_position, length, C: tl.constexpr):
    """Return the positions of one tile of the sequence, and its tile of the input."""
    positions = first_position + tl.arange(0, C.block_tokens)
    channels, token_count = tl.arange(0, C.block_width), tl.num_programs(0) * length
    offsets, mask = index_tile(positions, length, 1, channels, C.width, token_count)
    return positions, (offsets + tl.program_id(0) * length, mask)


@triton.jit
def _index_workspace(positions, position_count, slab, sequence):
    return index_tile(positions, position_count, 1, slab[0], slab[1], sequence[0])


@triton.jit
def _attention_block_kernel(
    x_ptr, sum_ptr, out_ptr, workspace_ptr, norm, first, second, dropout, weight_dropout,
    length, padded_length: tl.constexpr, attention_tile_count: tl.constexpr,
    C: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    run, start, sequence = _locate_sequence(length, padded_length, C)
    qkv_ptr, mixed_ptr, log_sums_ptr = _split_workspace(workspace_ptr, sequence, C, A)
    norm = load_norm(norm, run, C.width, C.block_width)
    bias = load_second_bias(second, run, C)
    for first_position in range(0, padded_length, C.block_tokens):
        positions, tile = _index_tokens(first_position, length, C)
        y = compute_branch_input(load_tile(x_ptr + start, tile), norm, C)
        for first_unit in range(0, C.first_outputs, C.block_first_units):
            slab = first_unit + tl.arange(0, C.block_first_units), C.first_outputs
            qkv = apply_first_layer(y, load_first_layer(first, run, slab, C), C)
            store_tile(qkv_ptr, _index_workspace(positions, padded_length, slab, sequence), qkv)
    tl.debug_barrier()
    for index in range(attention_tile_count):
        attend_tile(qkv_ptr, mixed_ptr, log_sums_ptr, weight_dropout, index, sequence, A)
    tl.debug_barrier()
    for first_position in range(0, padded_length, C.block_tokens):
        positions, tile = _index_tokens(first_position, length, C)
        x = load_tile(x_ptr + start, tile)
        update = tl.zeros_like(x) + bias
        for first_unit in range(0, C.width, C.block_units):
            slab = first_unit + tl.arange(0, C.block_units), C.width
            mixed = load_tile(mixed_ptr, _index_workspace(positions, padded_length, slab, sequence))
            update += dot(mixed, load_second_weight(second, run, slab, C), C.method)
        store_block_output(x, update, sum_ptr + start, out_ptr + start, tile, norm, dropout, run, C)


@triton.jit
def _attention_block_backward_kernel(
    x_ptr, sum_ptr, workspace_ptr, out_grad_ptr, x_grad_ptr, grad_workspace_ptr,
    norm_grads, first_grads, second_grads, norm, first, second, dropout, weight_dropout,
    length, padded_length: tl.constexpr, attention_tile_count: tl.constexpr,
    C: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """Each tile of tokens is one split. `x_grad` holds the residual's gradient in the meantime."""
    run, start, sequence = _locate_sequence(length, padded_length, C)
    qkv_ptr, mixed_ptr, log_sums_ptr = _split_workspace(workspace_ptr, sequence, C, A)
    qkv_grad_ptr, mixed_grad_ptr, row_dots_ptr = _split_workspace(
        grad_workspace_ptr, sequence, C, A
    )
    norm = load_norm(norm, run, C.width, C.block_width)
    block_count = tl.cdiv(padded_length, C.block_tokens)
    first_part = (run * tl.num_programs(0) + tl.program_id(0)) * block_count
    for first_position in range(0, padded_length, C.block_tokens):
        positions, tile = _index_tokens(first_position, length, C)
        part = first_part + first_position // C.block_tokens
        sum_grad, update_grad = backpropagate_block_output(
            sum_ptr + start, out_grad_ptr + start, tile, norm, dropout, norm_grads, second_grads,
            run, part, C,
        )  # fmt: skip
        store_tile(x_grad_ptr + start, tile, sum_grad)
        for first_unit in range(0, C.width, C.block_units):
            slab = first_unit + tl.arange(0, C.block_units), C.width
            slab_tile = _index_workspace(positions, padded_length, slab, sequence)
            weight = load_second_weight(second, run, slab, C)
            mixed_grad = backpropagate_second_layer(
                load_tile(mixed_ptr, slab_tile), update_grad, weight, second_grads, part, slab, C
            )
            store_tile(mixed_grad_ptr, slab_tile, mixed_grad)
    tl.debug_barrier()
    for index in range(attention_tile_count):
        backpropagate_queries(
            qkv_ptr, mixed_ptr, log_sums_ptr, mixed_grad_ptr, row_dots_ptr, qkv_grad_ptr,
            weight_dropout, index, sequence, A,
        )  # fmt: skip
    tl.debug_barrier()
    for index in range(attention_tile_count):
        backpropagate_keys(
            qkv_ptr, log_sums_ptr, mixed_grad_ptr, row_dots_ptr, qkv_grad_ptr,
            weight_dropout, index, sequence, A,
        )  # fmt: skip
    tl.debug_barrier()
    for first_position in range(0, padded_length, C.block_tokens):
        positions, tile = _index_tokens(first_position, length, C)
        part = first_part + first_position // C.block_tokens
        x, sum_grad = load_tile(x_ptr + start, tile), load_tile(x_grad_ptr + start, tile)
        y, y_grad = compute_branch_input(x, norm, C), tl.zeros_like(x)
        for first_unit in range(0, C.first_outputs, C.block_first_units):
            slab = first_unit + tl.arange(0, C.block_first_units), C.first_outputs
            grad = load_tile(qkv_grad_ptr, _index_workspace(positions, length, slab, sequence))
            weight = load_first_layer(first, run, slab, C)[0]
            y_grad += backpropagate_first_layer(y, grad, weight, first_grads, part, slab, C)
        tl.debug_barrier()  # Another thread may hold a copy of an element of sum_grad.
        store_block_input_gradient(
            x, x_grad_ptr + start, tile, sum_grad, y_grad, norm, norm_grads, part, C
        )


class _AttentionBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: FusedBlock,
        config: AttentionConfig,
        warps: int,
        length: int,
        dropout: Dropout | None,
        x: Tensor,
        *_: Tensor,
    ) -> Tensor:
        x, (run_count, width, token_count) = make_dense(x), x.shape
        batch_size, padded_length = token_count // length, round_up(length)
        ctx.block, ctx.grid = block, (batch_size, run_count)
        ctx.split_count = batch_size * triton.cdiv(length, block.config.block_tokens)
        sizes = length, padded_length, config.count_tiles(padded_length)
        ctx.arguments = *block.arguments, pass_dropout(dropout), *sizes, block.config, config
        ctx.options = {"warps": warps}
        residual_sum, out = block.allocate_outputs(x)
        workspace = x.new_empty(run_count, batch_size, 4 * width + config.heads, padded_length)
        launch(
            _attention_block_kernel,
            ctx.grid,
            x,
            residual_sum,
            out,
            workspace,
            *ctx.arguments,
            **ctx.options,
        )
        ctx.save_for_backward(x, residual_sum, workspace)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, residual_sum, workspace = ctx.saved_tensors
        x_grad, grad_workspace = torch.empty_like(x), torch.empty_like(workspace)
        grads, grad_arguments = ctx.block.allocate_gradients(ctx.split_count)
        launch(
            _attention_block_backward_kernel, ctx.grid, x, residual_sum, workspace,
            make_dense(out_grad), x_grad, grad_workspace, *grad_arguments, *ctx.arguments,
            **ctx.options,
        )  # fmt: skip
        return None, None, None, None, None, x_grad, *grads.get_autograd_results()


def attention_block(
    tiles: AttentionBlockTiles,
    x: Tensor,
    residual: Residual,
    qkv: Affine,
    output: Affine,
    heads: int,
    length: int,
    causal: bool,
    dropout: Dropout | None,
    rotary: bool = False,
) -> Tensor:
    assert not rotary
    block_tokens, plane_type = get_block_size(length, tiles.tokens), tiles.attention.plane_type
    block = FusedBlock(residual, (*qkv, *output), block_tokens, tiles.units, plane_type)
    config = AttentionConfig.from_tiles(tiles.attention, x.shape[1], heads, length, causal)
    warps = tiles.attention.warps
    return _AttentionBlock.apply(
        block, config, warps, length, dropout, x.float(), *block.parameters
    )
