"""Products of two tiles on tensor cores, at each precision.

A factor is split into planes: tiles of a narrower type whose sum approximates it. A method names
that type and the number of products. fp16 and TF32 have the same 11 significant bits, so one plane
gives `tf32`, and two give `fp32`. fp16 has twice the throughput and takes either memory layout, but
its range is narrow, so each tile is first scaled by a power of 2.

A split factor is the tuple (planes, inverse scale).
"""

import triton
import triton.language as tl

from trainables.ops.precision import get_precision

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_METHODS = {
    "fp32": {"tf32": "tf32x3", "fp16": "fp16x3"},
    "tf32": {"tf32": "tf32", "fp16": "fp16"},
    "bf16": {"tf32": "bf16", "fp16": "bf16"},
}


def get_method(plane_type: str, precision: str | None = None) -> str:
    """Return the method with planes of `plane_type`, for `precision` or the active one."""
    return _METHODS[precision or get_precision()][plane_type]


@triton.jit
def compute_bound(x):
    """Return the largest magnitude. A warp reduces integers in one instruction."""
    bits = x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits).to(tl.float32, bitcast=True)


@triton.jit
def _round_to_tf32(x):
    """Veltkamp's splitting, which retains NaN. Tensor cores would truncate instead."""
    return tl.fma(x, -8192.0, x * 8193.0)


@triton.jit
def _round_to_bf16(x):
    x = x.to(tl.bfloat16)
    return x.to(tl.float32) if _IS_INTERPRETED else x  # The interpreter multiplies bit patterns.


@triton.jit
def get_inverse_scale(bound):
    """Return the normal power of 2 whose inverse moves `bound` into [2^14, 2^15)."""
    exponent = tl.maximum(bound.to(tl.int32, bitcast=True) >> 23 & 0xFF, 15) - 14
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_bounded(x, bound, METHOD: tl.constexpr):
    """Split `x`, whose magnitudes are at most the scalar `bound`.

    Two fp16 planes have a relative error of 2^-22, or an absolute error of 2^-39 `bound`.
    """
    inverse_scale = 1.0
    if METHOD == "bf16":
        planes = (_round_to_bf16(x),)
    elif METHOD == "tf32" or METHOD == "tf32x3":
        x = x.to(tl.float32)
        high = _round_to_tf32(x)
        planes = high, x - high
    else:
        inverse_scale = get_inverse_scale(bound)
        scale = (254 << 23) - inverse_scale.to(tl.int32, bitcast=True)
        x = x.to(tl.float32) * scale.to(tl.float32, bitcast=True)
        high = x.to(tl.float16)
        planes = high, (x - high.to(tl.float32)).to(tl.float16)
    return planes, inverse_scale


@triton.jit
def split(x, METHOD: tl.constexpr):
    return split_bounded(x, compute_bound(x), METHOD)


@triton.jit
def transpose(factor):
    planes = ()
    for index in tl.static_range(len(factor[0])):
        planes += (tl.trans(factor[0][index]),)
    return planes, factor[1]


@triton.jit
def multiply_planes(a, b, METHOD: tl.constexpr):
    """Return the product of two split factors, still multiplied by their scales.

    Tensor cores truncate their sums, so the small terms come first, and the caller accumulates.
    """
    result = tl.zeros((a[0][0].shape[0], b[0][0].shape[1]), tl.float32)
    if METHOD == "tf32x3" or METHOD == "fp16x3":
        result = tl.dot(a[0][1], b[0][0], result)
        result = tl.dot(a[0][0], b[0][1], result)
    return tl.dot(a[0][0], b[0][0], result)


@triton.jit
def multiply(a, b, METHOD: tl.constexpr):
    return multiply_planes(a, b, METHOD) * (a[1] * b[1])


@triton.jit
def dot(a, b, METHOD: tl.constexpr):
    return multiply(split(a, METHOD), split(b, METHOD), METHOD)
