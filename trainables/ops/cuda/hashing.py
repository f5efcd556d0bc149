"""The counter-based random draws and dropout masks, bit for bit those of the reference."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.tiles import launch, make_dense
from trainables.ops.operations import Dropout
from trainables.ops.reference import GOLDEN_RATIO

_BLOCK = 1024
_INCREMENT = tl.constexpr(GOLDEN_RATIO % 2**64)


@triton.jit
def _hash_splitmix64(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _draw_signed_uniform(key, indices):
    bits = _hash_splitmix64(key + (indices + 1).to(tl.uint64) * _INCREMENT)
    high_bits = (bits >> 32).to(tl.uint32).to(tl.int32, bitcast=True)
    return ((high_bits >> 8) | 1).to(tl.float32) * 1.1920928955078125e-07  # 2^-23


@triton.jit
def _load_bits(ptr, mask=None):
    return tl.load(ptr, mask).to(tl.uint64, bitcast=True)


@triton.jit
def compute_dropout_scale(dropout, run, indices):
    """Return 0 or 1 / (1 - rate) for these elements of a run. `dropout` is from `pass_dropout`."""
    keys_ptr, salt_ptr, rate = dropout
    key = _hash_splitmix64(_load_bits(keys_ptr + run) ^ _load_bits(salt_ptr))
    is_kept = (_draw_signed_uniform(key, indices) + 1) * 0.5 >= rate
    return tl.where(is_kept, 1 / (1 - rate), 0.0)


@triton.jit
def _get_indices(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["size"])
def _hash_kernel(numbers_ptr, out_ptr, size, BLOCK: tl.constexpr):
    indices = _get_indices(BLOCK)
    bits = _hash_splitmix64(_load_bits(numbers_ptr + indices, indices < size))
    tl.store(out_ptr + indices, bits.to(tl.int64, bitcast=True), indices < size)


@triton.jit(do_not_specialize=["size", "count"])
def _signed_uniform_kernel(keys_ptr, out_ptr, size, count, BLOCK: tl.constexpr):
    indices = _get_indices(BLOCK)
    keys = _load_bits(keys_ptr + indices // count, indices < size)
    tl.store(out_ptr + indices, _draw_signed_uniform(keys, indices % count), indices < size)


@triton.jit
def _dropout_kernel(x_ptr, out_ptr, dropout, size, BLOCK: tl.constexpr):
    run, indices = tl.program_id(1).to(tl.int64), _get_indices(BLOCK)
    x = tl.load(x_ptr + run * size + indices, indices < size).to(tl.float32)
    out = x * compute_dropout_scale(dropout, run, indices)
    tl.store(out_ptr + run * size + indices, out, indices < size)


def hash_splitmix64(numbers: Tensor) -> Tensor:
    out = numbers.new_empty(numbers.shape)
    launch(
        _hash_kernel,
        (triton.cdiv(out.numel(), _BLOCK),),
        make_dense(numbers),
        out,
        out.numel(),
        _BLOCK,
    )
    return out


def draw_signed_uniform(keys: Tensor, count: int) -> Tensor:
    out = torch.empty(*keys.shape, count, device=keys.device)
    launch(
        _signed_uniform_kernel,
        (triton.cdiv(out.numel(), _BLOCK),),
        make_dense(keys),
        out,
        out.numel(),
        count,
        _BLOCK,
    )
    return out


@functools.cache
def _get_salt_tensor(salt: int, device: torch.device) -> Tensor:
    """Triton would compile a kernel again for an integer argument with other low bits."""
    return torch.tensor([salt]).to(device)  # The copy blocks, so any stream may read it.


def pass_dropout(dropout: Dropout | None) -> tuple[Tensor, Tensor, float] | None:
    if dropout is None:
        return None
    salt = _get_salt_tensor(dropout.salt, dropout.keys.device)
    return make_dense(dropout.keys), salt, dropout.rate


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.dropout, out, size = dropout, x.new_empty(x.shape), x[0].numel()
        launch(
            _dropout_kernel,
            (triton.cdiv(size, _BLOCK), len(x)),
            make_dense(x),
            out,
            pass_dropout(dropout),
            size,
            _BLOCK,
        )
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        return _Dropout.apply(out_grad, ctx.dropout), None


def apply_dropout(x: Tensor, dropout: Dropout) -> Tensor:
    return _Dropout.apply(x, dropout)
