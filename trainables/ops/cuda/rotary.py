"""Rotary positions in one launch. The backward pass is the inverse rotation."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.tiles import launch, make_dense
from trainables.ops.reference import compute_rotations

_BLOCK = 1024


@triton.jit
def _rotate_kernel(
    qkv_ptr, out_ptr, cos_ptr, sin_ptr, sign, pair_count, token_count, length,
    HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each element is one token of one pair of channels. The last third are the values."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pairs, tokens = indices // token_count, indices % token_count
    mask, is_rotated = pairs < pair_count, 3 * pairs < 2 * pair_count
    start = tl.program_id(1).to(tl.int64) * 2 * pair_count * token_count
    first = start + (pairs // HALF * 2 * HALF + pairs % HALF) * token_count + tokens
    second, entries = first + HALF * token_count, pairs % HALF * length + tokens % length
    a = tl.load(qkv_ptr + first, mask).to(tl.float32)
    b = tl.load(qkv_ptr + second, mask).to(tl.float32)
    cos = tl.load(cos_ptr + entries, is_rotated, 1.0)
    sin = tl.load(sin_ptr + entries, is_rotated, 0.0) * sign
    tl.store(out_ptr + first, a * cos - b * sin, mask)
    tl.store(out_ptr + second, b * cos + a * sin, mask)


@functools.cache  # Unbounded, because a CUDA graph holds the addresses.
def _build_tables(width: int, length: int, device: torch.device) -> list[Tensor]:
    """The copies block, so any stream may read them."""
    return [table.float().to(device) for table in compute_rotations(width, length, "cpu")]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, length: int, sign: float) -> Tensor:
        ctx.inverse, out = (heads, length, -sign), qkv.new_empty(qkv.shape)
        run_count, channel_count, token_count = qkv.shape
        pair_count, width = channel_count // 2, channel_count // 3 // heads
        launch(
            _rotate_kernel, (triton.cdiv(pair_count * token_count, _BLOCK), run_count),
            make_dense(qkv), out, *_build_tables(width, length, qkv.device), sign,
            pair_count, token_count, length, width // 2, _BLOCK,
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(out_grad, *ctx.inverse), None, None, None


def rotate(qkv: Tensor, heads: int, length: int) -> Tensor:
    return _Rotate.apply(qkv, heads, length, 1.0)
