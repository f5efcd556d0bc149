"""Attention for a batch of prompts followed by their substitutes, which have the same shape.

A substitute token attends to itself and to the earlier tokens of its prompt. If attention alone
mixes tokens, one pass therefore gives the output at each position with only that token replaced.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from trainables.ops import reference
from trainables.ops.backend import Backend, Operation

_ATTENTION_FREE_OPERATIONS = ("layer_norm", "linear", "mlp", "mlp_block", "rotate")
"""Any other operation runs its fallback, because a fused kernel may contain attention."""


def _attend_substitutes(q: Tensor, k: Tensor, v: Tensor, stride: int, **options: Any) -> Tensor:
    """Return the substitutes' attention, which is valid at positions 0, `stride`, ...

    The first axis of each input has the prompts, then the substitutes. The last two are
    (length, head width).
    """
    count, length = len(q) // 2, q.shape[-2]
    positions = torch.arange(length, device=q.device)
    rows = positions[::stride, None]
    mask = torch.cat([positions < rows, rows == rows.T], 1)
    k, v = (torch.cat([x[:count], x[count:, ..., ::stride, :]], -2) for x in (k, v))
    out = scaled_dot_product_attention(
        q[count:, ..., ::stride, :].contiguous(), k, v, mask, **options
    )
    return out.index_select(-2, positions // stride)


def _apply_attention(
    stride: int, kernel: Operation, qkv: Tensor, heads: int, length: int, *options: Any
) -> Tensor:
    prompts = kernel(qkv.chunk(2, 2)[0].contiguous(), heads, length, *options)
    # (3, batch, runs x heads, length, head width)
    split = qkv.unflatten(2, (-1, length)).unflatten(1, (3, heads, -1)).permute(1, 4, 0, 2, 5, 3)
    q, k, v = split.flatten(2, 3)
    out = _attend_substitutes(q, k, v, stride)
    return torch.cat([prompts, out.permute(1, 3, 0, 2).reshape(prompts.shape)], 2)


def _apply_linear_attention(kernel: Operation, qkv: Tensor, heads: int, length: int) -> Tensor:
    """A token does not attend to itself, so the substitutes need only their prompts' keys."""
    queries, keys_and_values = qkv.tensor_split([qkv.shape[1] // 3], 1)
    shared = keys_and_values.chunk(2, 2)[0].repeat(1, 1, 2)
    return kernel(torch.cat([queries, shared], 1), heads, length)


@dataclass
class SubstitutionBackend(Backend):
    """Intercepts the attention of a model that is written in `trainables.ops`."""

    stride: int = 1

    def find_kernel(self, fallback: Operation, arguments: tuple[Any, ...]) -> Operation | None:
        find_kernel = partial(super().find_kernel, fallback, arguments)
        if fallback is reference.attention:
            return partial(_apply_attention, self.stride, find_kernel() or fallback)
        if fallback is reference.linear_attention:
            return partial(_apply_linear_attention, find_kernel() or fallback)
        return find_kernel() if fallback.__name__ in _ATTENTION_FREE_OPERATIONS else None


class SubstitutionMode(TorchFunctionMode):
    """Intercepts the attention of a torch module whose first axis is the batch."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if func is scaled_dot_product_attention else func)(
            *args, **kwargs or {}
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if attn_mask is not None or dropout_p or not is_causal:
            raise NotImplementedError(
                "substitution needs is_causal, without attn_mask or dropout_p"
            )
        q, k, v = (x.chunk(2)[0] for x in (query, key, value))
        prompts = scaled_dot_product_attention(q, k, v, is_causal=True, **options)
        return torch.cat([prompts, _attend_substitutes(query, key, value, self.stride, **options)])
