"""Numba kernels for fp32 on the CPU. Each replaces one operation of `ops.reference`.

Each run is processed separately, so its results do not depend on the other runs of its pack.
"""

from typing import Any

import torch

from trainables.ops.backend import Backend, Operation
from trainables.ops.cpu.adam import adam_step
from trainables.ops.cpu.attention import attention
from trainables.ops.cpu.blocks import attention_block, mlp_block
from trainables.ops.cpu.dense import linear, mlp
from trainables.ops.cpu.dropout import apply_dropout
from trainables.ops.cpu.hashing import draw_signed_uniform, hash_splitmix64
from trainables.ops.cpu.linear_attention import linear_attention
from trainables.ops.cpu.loss import mean_squared_error, supports_targets
from trainables.ops.cpu.norm import layer_norm
from trainables.ops.cpu.positions import add_positions, select_positions
from trainables.ops.cpu.rotary import rotate
from trainables.ops.operations import Dropout
from trainables.ops.precision import get_precision

_WITH_WEIGHT_PRODUCTS = attention_block, linear, mlp, mlp_block
_KERNELS: dict[str, Any] = {
    kernel.__name__: kernel
    for kernel in (
        *_WITH_WEIGHT_PRODUCTS,
        *(attention, layer_norm, linear_attention, rotate, mean_squared_error, adam_step),
        *(add_positions, select_positions, apply_dropout, draw_signed_uniform, hash_splitmix64),
    )
}


def find_kernel(
    backend: Backend, fallback: Operation, arguments: tuple[Any, ...]
) -> Operation | None:
    """Return the kernel for `fallback`, or None if it does not support the arguments."""
    kernel: Operation | None = _KERNELS.get(fallback.__name__)
    if arguments[0].dtype not in (torch.float32, torch.int64) or not arguments[0].numel():
        return None
    if kernel in _WITH_WEIGHT_PRODUCTS and get_precision() != "fp32":
        return None
    if kernel is attention and not all(isinstance(x, Dropout | None) for x in arguments[4:]):
        return None
    if kernel is mean_squared_error and not supports_targets(*arguments):
        return None
    return None if kernel is apply_dropout and arguments[0].dim() != 3 else kernel
