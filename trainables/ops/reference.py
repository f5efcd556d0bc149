"""The PyTorch reference of each operation: its definition, and the fallback if no kernel applies.

Activations are (runs, channels, tokens), where tokens is batch x length. With tokens innermost,
a model of width 4 fills vector registers as well as one of width 256.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from trainables.ops.hooks import call_layer, is_observed
from trainables.ops.parameters import Gradients

ROTARY_BASE = 10_000.0
GOLDEN_RATIO = -0x61C8864680B583EB  # SplitMix64's increment, as int64

Affine = tuple[Tensor, Tensor]
"""A linear layer's weight and bias."""


class Transform(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return weight @ x + bias, for `weight` (runs, outputs, inputs) and `bias` (runs, outputs)."""
    return torch.baddbmm(bias[..., None], weight, x)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    normalised = functional.layer_norm(x.mT, gain.shape[1:], eps=eps).mT
    return torch.addcmul(bias[..., None], normalised, gain[..., None])


def mlp(x: Tensor, first: Affine, second: Affine, tanh: bool) -> Tensor:
    hidden = call_layer("mlp_in", linear, x, *first)
    hidden = functional.gelu(hidden, approximate="tanh" if tanh else "none")
    return call_layer("mlp_out", linear, hidden, *second)


def _split_heads(qkv: Tensor, heads: int, length: int) -> Tensor:
    """Return the queries, keys and values as (3, runs, batch x heads, length, head width)."""
    split = qkv.reshape(len(qkv), 3, heads, -1, qkv.shape[2] // length, length)
    return split.permute(1, 0, 4, 2, 5, 3).contiguous().flatten(2, 3)


def _merge_heads(out: Tensor, heads: int) -> Tensor:
    return out.unflatten(1, (-1, heads)).permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)


def attention(
    qkv: Tensor, heads: int, length: int, causal: bool, dropout: Transform | None = None
) -> Tensor:
    """Apply softmax attention within each sequence. Channels are queries, then keys, then values.

    `dropout` is applied to the attention weights, shaped (runs, batch x heads, length, length).
    """
    queries, keys, values = _split_heads(qkv, heads, length)
    if dropout is None and qkv.is_cpu and not is_observed():  # On CUDA it may use atomics.
        out = functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    else:
        scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
        if causal:
            scores = scores + scores.new_full((length, length), -math.inf).triu(1)
        weights = call_layer("weights", torch.softmax, scores, -1)
        out = (dropout(weights) if dropout else weights) @ values
    return _merge_heads(out, heads)


def linear_attention(qkv: Tensor, heads: int, length: int) -> Tensor:
    """Give token t the mean of (q_t . k_s) v_s over the tokens s < t, and token 0 zeros."""
    queries, keys, values = _split_heads(qkv, heads, length)
    counts = torch.arange(length, device=qkv.device).clamp(min=1)[:, None]
    weights = call_layer("weights", lambda scores: scores.tril(-1) / counts, queries @ keys.mT)
    return _merge_heads(weights @ values, heads)


def compute_rotations(width: int, length: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of rotary positions, each (width / 2, length), in float64."""
    exponents = torch.arange(0, width, 2, device=device, dtype=torch.float64) / -width
    frequencies = (exponents * math.log(ROTARY_BASE)).exp()
    angles = frequencies[:, None] * torch.arange(length, device=device)
    return angles.cos(), angles.sin()


def rotate(qkv: Tensor, heads: int, length: int) -> Tensor:
    """Apply rotary positions to the queries and keys, as in GPT-NeoX and Llama.

    In a head of width w, channels i and i + w / 2 turn by position * ROTARY_BASE^(-2 i / w).
    """
    split = qkv.reshape(len(qkv), 3 * heads, 2, -1, qkv.shape[2] // length, length)
    (first, second), values = split[:, : 2 * heads].unbind(2), split[:, 2 * heads :]
    rotations = compute_rotations(2 * split.shape[3], length, qkv.device)
    cos, sin = (table[:, None].to(qkv.dtype) for table in rotations)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], 2)
    return torch.cat([rotated, values], 1).reshape(qkv.shape)


def sum_gradients(weights: Tensor, gradients: Gradients) -> Tensor:
    """Return the gradients in the layout of `weights`, as a buffer that the caller may change."""
    return gradients.concatenate()


class AdamConfig(NamedTuple):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    is_decoupled: bool = False
    """True gives AdamW's weight decay, and False an L2 penalty."""

    @property
    def log_betas(self) -> tuple[float, ...]:
        return tuple(math.log(max(beta, 1e-30)) for beta in (self.beta1, self.beta2))


def adam_step(
    weights: Tensor,
    gradients: Gradients | Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr: Tensor,
    decay: Tensor,
    step: Tensor,
    config: AdamConfig,
    decay_mask: Tensor | None,
) -> None:
    """Apply the update of `torch.optim.Adam` or `AdamW` in place, after `step` earlier updates.

    `lr` and `decay` have one value for each run, and `decay_mask` one for each column.
    """
    grads = gradients if isinstance(gradients, Tensor) else gradients.concatenate()
    decay = decay[:, None] if decay_mask is None else decay[:, None] * decay_mask
    if config.is_decoupled:
        weights.addcmul_(weights, lr[:, None] * decay, value=-1)
    else:
        grads = grads.addcmul(weights, decay)
    exp_avg.lerp_(grads, 1 - config.beta1)
    exp_avg_sq.mul_(config.beta2).addcmul_(grads, grads, value=1 - config.beta2)
    correction_1, correction_2 = (-torch.expm1((step + 1) * log) for log in config.log_betas)
    denominator = (exp_avg_sq / correction_2).sqrt_().add_(config.eps)
    weights.addcdiv_(exp_avg * (lr / correction_1)[:, None], denominator, value=-1)


def hash_splitmix64(numbers: Tensor) -> Tensor:
    """Apply SplitMix64's output function to int64. The masks make the shifts logical."""
    numbers = (numbers ^ (numbers >> 30 & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    numbers = (numbers ^ (numbers >> 27 & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return numbers ^ (numbers >> 31 & 0x1FFFFFFFF)


def draw_signed_uniform(keys: Tensor, count: int) -> Tensor:
    """Return `count` draws per key: odd multiples of 2^-23 in (-1, 1), which are exact in fp32."""
    counters = torch.arange(1, count + 1, device=keys.device) * GOLDEN_RATIO
    return (hash_splitmix64(keys[..., None] + counters) >> 40 | 1).float() * 2.0**-23
