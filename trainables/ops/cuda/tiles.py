"""Device functions on 2-D tiles, and the host code that passes tensors to them.

A parameter reaches a kernel as (pointer, run stride), and its gradient as (pointer, split stride).
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.parameters import ALIGNMENT, get_gradient_buffer

LOG2_E = tl.constexpr(1.4426950408889634)

MAX_SPLITS = 256
"""The most partial sums of a gradient that the optimizer adds, which it does in sequence."""
_is_compile_only = ContextVar("is_compile_only", default=False)

type Strided = tuple[Tensor, int]


@triton.jit
def _invert(x):
    """Return 1 / x for x >= 1 in two instructions. A division takes nine."""
    return tl.rsqrt(x * x)


@triton.jit
def compute_gelu(x, TANH: tl.constexpr):
    """Return GELU and its derivative."""
    if TANH:
        cdf = _invert(1 + tl.exp2(x * (-1.5957691216 * LOG2_E) * (1 + 0.044715 * x * x)))
        density = cdf * (1 - cdf) * 1.5957691216 * (1 + 0.134145 * x * x)
    else:
        # Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
        density = 0.3989422804 * tl.exp2(x * x * (-0.5 * LOG2_E))
        t = _invert(1 + 0.2316419 * tl.abs(x))
        series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
        cdf = tl.where(x < 0, tail, 1 - tail)
    return x * cdf, cdf + x * density


@triton.jit
def index_tile(rows, row_count, row_stride, columns, column_count, column_stride):
    """Return the offsets and the mask of a tile."""
    offsets = rows[:, None] * row_stride + columns[None, :] * column_stride
    return offsets, (rows[:, None] < row_count) & (columns[None, :] < column_count)


@triton.jit
def load_tile(ptr, tile):
    return tl.load(ptr + tile[0], tile[1], 0.0)


@triton.jit
def store_tile(ptr, tile, values):
    tl.store(ptr + tile[0], values, tile[1])


@triton.jit
def offset_pointer(strided, index):
    """Return the start of run or split `index`."""
    return strided[0] + index * strided[1]


@triton.jit
def load_vector(parameter, run, indices, limit):
    """Return some elements of a run's vector, as a row."""
    return tl.load(offset_pointer(parameter, run) + indices, indices < limit, 0.0)[None, :]


def get_block_size(size: int, maximum: int = 2**20) -> int:
    """Return the power of 2 that covers `size`, from 16, which `tl.dot` needs, to `maximum`."""
    return max(16, min(maximum, 1 << (size - 1).bit_length()))


@functools.cache
def _wrap_fields(config: Any) -> Any:
    """Triton 3.6 accepts a field as a function argument only if it is a `constexpr` itself."""
    return replace(config, **{name: tl.constexpr(value) for name, value in vars(config).items()})


@contextmanager
def compile_only() -> Iterator[None]:
    """Make `launch` compile its kernel without running it."""
    token = _is_compile_only.set(True)
    try:
        yield
    finally:
        _is_compile_only.reset(token)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    max_registers: int | None = None,
) -> None:
    """Launch a kernel. A frozen dataclass among the arguments holds compile-time constants."""
    if not triton.knobs.runtime.interpret:
        arguments = tuple(_wrap_fields(a) if is_dataclass(type(a)) else a for a in arguments)
    kernel.run(
        *arguments, grid=grid, warmup=_is_compile_only.get(), num_warps=warps, num_stages=stages,
        enable_fp_fusion=True, maxnreg=max_registers,
    )  # fmt: skip


def make_dense(x: Tensor) -> Tensor:
    """Return `x` contiguous and aligned, so that a shape always runs the same compiled kernel."""
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def pass_parameter(parameter: Tensor) -> Strided:
    if not parameter[0].is_contiguous():
        parameter = parameter.contiguous()
    return parameter, parameter.stride(0)


class GradientOutputs:
    """Where a backward kernel writes the partial gradients of `parameters`."""

    def __init__(self, parameters: Sequence[Tensor], split_count: int) -> None:
        self.buffers, self.has_own_buffers, self._temporaries = [], [], []
        self.arguments: list[Strided] = []
        for parameter in parameters:
            buffer = get_gradient_buffer(parameter)
            self.buffers.append(buffer)
            self.has_own_buffers.append(buffer is getattr(parameter, "gradient_buffer", None))
            sums = buffer.acquire(split_count if split_count <= MAX_SPLITS else 1)
            if split_count > MAX_SPLITS:
                total, size = sums[:, 0], parameter[0].numel()
                sums = sums.new_empty(len(sums), split_count, sums.shape[2])
                self._temporaries.append((sums[..., :size], total[:, :size]))
            self.arguments.append((sums, sums.stride(1)))

    def get_autograd_results(self) -> list[Tensor | None]:
        """Return None for each gradient that is in its parameter's own buffer."""
        for sums, total in self._temporaries:
            torch.sum(sums, 1, out=total)
        pairs = zip(self.buffers, self.has_own_buffers, strict=True)
        return [None if is_own else buffer.compute_sum() for buffer, is_own in pairs]
