"""Device functions on 2-D tiles, and the host code that passes tensors to them.

A parameter reaches a kernel as (pointer, run stride), and its gradient as (pointer, split stride).
"""

import functools
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.parameters import ALIGNMENT, get_gradient_buffer
from trainables.ops.precision import get_precision

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

type Strided = tuple[Tensor, int]


@triton.jit
def dot(a, b, accumulator, PRECISION: tl.constexpr):
    """Return a @ b + accumulator. PRECISION is `bf16` or an `input_precision` of `tl.dot`."""
    if PRECISION == "bf16":
        a, b = a.to(tl.bfloat16), b.to(tl.bfloat16)
        if _IS_INTERPRETED:  # The interpreter would multiply the bit patterns as integers.
            a, b = a.to(tl.float32), b.to(tl.float32)
        result = tl.dot(a, b, accumulator)
    else:
        result = tl.dot(a, b, accumulator, input_precision=PRECISION)
    return result


@triton.jit
def compute_gelu(x, TANH: tl.constexpr):
    """Return GELU and its derivative."""
    if TANH:
        cdf = tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
        density = cdf * (1 - cdf) * 1.5957691216 * (1 + 0.134145 * x * x)
    else:
        cdf = 0.5 + 0.5 * tl.erf(0.7071067812 * x)
        density = 0.3989422804 * tl.exp(-0.5 * x * x)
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


def get_block_size(size: int, maximum: int = 2**20) -> int:
    """Return the power of 2 that covers `size`, from 16, which `tl.dot` needs, to `maximum`."""
    return max(16, min(maximum, 1 << (size - 1).bit_length()))


def get_dot_precision() -> str:
    """Three TF32 products on the high and low halves of the factors keep fp32's accuracy."""
    precision = get_precision()
    return "tf32x3" if precision == "fp32" else precision


@functools.cache
def _wrap_fields(config: Any) -> Any:
    """Triton 3.6 accepts a field as a function argument only if it is a `constexpr` itself."""
    return replace(config, **{name: tl.constexpr(value) for name, value in vars(config).items()})


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1
) -> None:
    """Launch a kernel. A frozen dataclass among the arguments holds compile-time constants."""
    if not _IS_INTERPRETED:
        arguments = tuple(_wrap_fields(a) if is_dataclass(type(a)) else a for a in arguments)
    kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)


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
        self.parameters, self.buffers = parameters, []
        self.arguments: list[Strided] = []
        for parameter in parameters:
            self.buffers.append(get_gradient_buffer(parameter))
            partial_sums = self.buffers[-1].acquire(split_count)
            self.arguments.append((partial_sums, partial_sums.stride(1)))

    def get_autograd_results(self) -> list[Tensor | None]:
        """Return None for each gradient that is already in its parameter's own buffer."""
        return [
            None if buffer is getattr(parameter, "gradient_buffer", None) else buffer.compute_sum()
            for parameter, buffer in zip(self.parameters, self.buffers, strict=True)
        ]
