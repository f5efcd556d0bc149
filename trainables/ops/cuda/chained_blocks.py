"""Blocks that are too wide to fuse, as chains of the tuned kernels of their operations.

The residual sum is the epilogue of a block's last product. Its gradient is added by the backward
kernel of the block's first operation, which therefore also returns the input as `skip`.
"""

from typing import Any

from torch import Tensor

from trainables.ops import operations, reference
from trainables.ops.backend import Operation, get_backend
from trainables.ops.blocks import Residual
from trainables.ops.operations import Dropout
from trainables.ops.reference import Affine


def _find_part(fallback: Operation, arguments: tuple[Any, ...]) -> Operation | None:
    return get_backend(arguments[0].device.type).find_kernel(fallback, arguments)


def _start_branch(fallback: Operation, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the operation's output, and the input for the residual sum."""
    if kernel := _find_part(fallback, arguments):
        out, skip = kernel(*arguments, returns_input=True)
        return out, skip
    return getattr(operations, fallback.__name__)(*arguments), arguments[0]


def _end_branch(residual: Residual, skip: Tensor, fallback: Operation, *arguments: Any) -> Tensor:
    """Return the block's output."""
    kernel, dropout = _find_part(fallback, arguments), residual.dropout
    if kernel and not dropout:
        out: Tensor = kernel(*arguments, addend=skip)
    else:
        update = getattr(operations, fallback.__name__)(*arguments)
        out = skip + (dropout(update) if dropout else update)
    return out if residual.norm_first else operations.layer_norm(out, *residual.norm, residual.eps)


def attention_block(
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
    if residual.norm_first:
        y, skip = _start_branch(reference.layer_norm, x, *residual.norm, residual.eps)
        y = operations.linear(y, *qkv)
    else:
        y, skip = _start_branch(reference.linear, x, *qkv)
    y = operations.rotate(y, heads, length) if rotary else y
    y = operations.attention(y, heads, length, causal, dropout)
    return _end_branch(residual, skip, reference.linear, y, *output)


def mlp_block(x: Tensor, residual: Residual, first: Affine, second: Affine, tanh: bool) -> Tensor:
    y = skip = x  # The MLP's kernel adds both gradients if its addend is its input.
    if residual.norm_first:
        y, skip = _start_branch(reference.layer_norm, x, *residual.norm, residual.eps)
    return _end_branch(residual, skip, reference.mlp, y, first, second, tanh)
