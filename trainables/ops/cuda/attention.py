"""Softmax attention as a standalone operation: one program for each tile of `softmax.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.hashing import pass_dropout
from trainables.ops.cuda.softmax import (
    AttentionConfig,
    AttentionTiles,
    attend_tile,
    backpropagate_keys,
    backpropagate_queries,
)
from trainables.ops.cuda.tiles import launch, make_dense
from trainables.ops.operations import Dropout


@triton.jit
def _locate_sequence(token_count, length, C: tl.constexpr):
    """Return the sequence, and its offset in qkv, in the output and in a per-head statistic."""
    index, run = tl.program_id(0), tl.program_id(2).to(tl.int64)
    head_start, token = run * C.heads * token_count, index * length
    sequence = token_count, length, length, run, index
    out_start = head_start * C.head_dim
    return sequence, 3 * out_start + token, out_start + token, head_start + token


@triton.jit
def _attention_kernel(
    qkv_ptr, out_ptr, log_sums_ptr, dropout, token_count, length, C: tl.constexpr
):
    sequence, qkv, out, statistic = _locate_sequence(token_count, length, C)
    attend_tile(
        qkv_ptr + qkv, out_ptr + out, log_sums_ptr + statistic, dropout, tl.program_id(1), sequence,
        C
    )  # fmt: skip


@triton.jit
def _attention_backward_kernel(
    qkv_ptr, out_ptr, log_sums_ptr, out_grad_ptr, row_dots_ptr, qkv_grad_ptr,
    dropout, token_count, length, C: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    sequence, qkv, out, statistic = _locate_sequence(token_count, length, C)
    if QUERIES:
        backpropagate_queries(
            qkv_ptr + qkv, out_ptr + out, log_sums_ptr + statistic, out_grad_ptr + out,
            row_dots_ptr + statistic, qkv_grad_ptr + qkv, dropout, tl.program_id(1), sequence, C,
        )  # fmt: skip
    else:
        backpropagate_keys(
            qkv_ptr + qkv, log_sums_ptr + statistic, out_grad_ptr + out,
            row_dots_ptr + statistic, qkv_grad_ptr + qkv, dropout, tl.program_id(1), sequence, C,
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        config: AttentionConfig,
        length: int,
        tiles: AttentionTiles,
        dropout: Dropout | None,
    ) -> Tensor:
        qkv, (run_count, channels, token_count) = make_dense(qkv), qkv.shape
        out = qkv.new_empty(run_count, channels // 3, token_count)
        log_sums = qkv.new_empty(run_count, config.heads, token_count, dtype=torch.float32)
        ctx.grid = token_count // length, config.count_tiles(length), run_count
        ctx.arguments = pass_dropout(dropout), token_count, length, config
        ctx.options = {"warps": tiles.warps}
        launch(_attention_kernel, ctx.grid, qkv, out, log_sums, *ctx.arguments, **ctx.options)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sums = ctx.saved_tensors
        out_grad, row_dots, qkv_grad = make_dense(out_grad), *map(torch.empty_like, (log_sums, qkv))
        for is_query_pass in (True, False):
            launch(
                _attention_backward_kernel, ctx.grid, qkv, out, log_sums, out_grad, row_dots,
                qkv_grad, *ctx.arguments, is_query_pass, **ctx.options,
            )  # fmt: skip
        return qkv_grad, None, None, None, None


def attention(
    tiles: AttentionTiles,
    qkv: Tensor,
    heads: int,
    length: int,
    causal: bool,
    dropout: Dropout | None = None,
) -> Tensor:
    config = AttentionConfig.from_tiles(tiles, qkv.shape[1] // 3, heads, length, causal)
    return _Attention.apply(qkv, config, length, tiles, dropout)
