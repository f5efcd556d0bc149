"""SplitMix64 hashing and uniform draws, each in one pass over memory instead of a dozen."""

from typing import Any

import torch
from torch import Tensor

from trainables.ops import reference
from trainables.ops.cpu.jit import kernel
from trainables.ops.cpu.simd import inlined
from trainables.ops.reference import GOLDEN_RATIO
from trainables.ops.trace import launch

hash_scalar = inlined(reference.hash_splitmix64)


@kernel
def _hash_kernel(numbers: Any, out: Any) -> None:
    for i in range(len(numbers)):
        out[i] = hash_scalar(numbers[i])


def hash_splitmix64(numbers: Tensor) -> Tensor:
    out = numbers.new_empty(numbers.shape, dtype=torch.int64)
    launch(_hash_kernel, numbers.contiguous().numpy().ravel(), out.numpy().ravel())
    return out


@kernel
def _signed_uniform_kernel(keys: Any, out: Any) -> None:
    for i in range(len(keys)):
        for j in range(out.shape[1]):
            out[i, j] = (hash_scalar(keys[i] + (j + 1) * GOLDEN_RATIO) >> 40 | 1) * 2.0**-23


def draw_signed_uniform(keys: Tensor, count: int) -> Tensor:
    out = keys.new_empty((*keys.shape, count), dtype=torch.float32)
    flat_keys = keys.contiguous().numpy().ravel()
    launch(_signed_uniform_kernel, flat_keys, out.numpy().reshape(len(flat_keys), count))
    return out
