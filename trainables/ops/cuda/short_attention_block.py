"""An attention block whose whole sequence is one tile, so that its weights stay in registers.

One program owns one sequence, and loops over slabs of channels as the MLP block does. A slab holds
whole heads. Tensor cores need 16 channels, so a narrow head is selected from its slab by a mask.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.blocks import Residual
from trainables.ops.cuda.hashing import compute_dropout_scale, pass_dropout
from trainables.ops.cuda.norm import load_norm
from trainables.ops.cuda.products import (
    compute_bound,
    dot,
    get_method,
    multiply,
    multiply_planes,
    split,
    split_bounded,
    transpose,
)
from trainables.ops.cuda.residual import (
    FusedBlock,
    apply_first_layer,
    backpropagate_block_output,
    backpropagate_first_layer,
    backpropagate_second_layer,
    compute_branch_input,
    load_first_layer,
    load_second_bias,
    load_second_weight,
    store_block_input_gradient,
    store_block_output,
)
from trainables.ops.cuda.tiles import (
    LOG2_E,
    get_block_size,
    index_tile,
    launch,
    load_tile,
    make_dense,
    store_tile,
)
from trainables.ops.operations import Dropout
from trainables.ops.reference import Affine

_LOG2_MAX_WEIGHT = tl.constexpr(14.0)
_MAX_WEIGHT = tl.constexpr(2.0**14)
"""Attention weights are computed in these units, so that fp16 planes need no further scale."""


class ShortAttentionTiles(NamedTuple):
    warps: int
    plane_type: str
    """Of the linear layers. With TF32 planes, the attention weights would change layout."""


@dataclass(frozen=True)
class _HeadConfig:
    method: str
    heads: int
    head_dim: int
    heads_per_slab: int
    scale: float
    causal: bool
    fills_tile: bool
    """Whether the length is the tile's, so that no key is padding."""


@triton.jit
def _locate_sequence(length, C: tl.constexpr):
    """Return the run, its offset in the input, and the sequence's tile."""
    run, token_count = tl.program_id(1).to(tl.int64), tl.num_programs(0) * length
    positions, channels = tl.arange(0, C.block_tokens), tl.arange(0, C.block_width)
    offsets, mask = index_tile(positions, length, 1, channels, C.width, token_count)
    return run, run * C.width * token_count, (offsets + tl.program_id(0) * length, mask)


@triton.jit
def _get_slab(first_head, part: tl.constexpr, C: tl.constexpr, A: tl.constexpr):
    """Return the channels of some heads' queries (`part` 0), keys (1) or values (2)."""
    start = part * C.width + first_head * A.head_dim
    return start + tl.arange(0, C.block_units), start + A.heads_per_slab * A.head_dim


@triton.jit
def _index_mixed(slab, length, C: tl.constexpr):
    positions, token_count = tl.arange(0, C.block_tokens), tl.num_programs(0) * length
    offsets, mask = index_tile(positions, length, 1, slab[0], slab[1], token_count)
    return offsets + tl.program_id(0) * length, mask


@triton.jit
def _load_projections(first, run, first_head, C: tl.constexpr, A: tl.constexpr):
    layers = ()
    for part in tl.static_range(3):
        layers += (load_first_layer(first, run, _get_slab(first_head, part, C, A), C),)
    return layers


@triton.jit
def _mask_head(values, others, head, A: tl.constexpr):
    """Return `values` in the channels of the slab's `head`, and `others` elsewhere."""
    if A.heads_per_slab > 1:
        is_in_head = tl.arange(0, values.shape[1])[None, :] // A.head_dim == head
        values = tl.where(is_in_head, values, others)
    return values


@triton.jit
def _compute_exponentials(queries, keys, length, C: tl.constexpr, A: tl.constexpr):
    """Return one head's softmax as numerators, up to `_MAX_WEIGHT`, and inverse denominators."""
    logits = multiply_planes(queries, transpose(keys), A.method)
    scale = queries[1] * keys[1] * (A.scale * LOG2_E) + 1e-37  # -inf * 0 would be NaN.
    positions = tl.arange(0, C.block_tokens)
    if A.causal:
        logits = tl.where(positions[None, :] <= positions[:, None], logits, float("-inf"))
    elif not A.fills_tile:
        logits = tl.where(positions[None, :] < length, logits, float("-inf"))
    exponentials = tl.exp2((logits - tl.max(logits, 1, keep_dims=True)) * scale + _LOG2_MAX_WEIGHT)
    return exponentials, 1 / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _compute_keep_scale(dropout, run, head, length, C: tl.constexpr, A: tl.constexpr):
    positions = tl.arange(0, C.block_tokens)
    matrix = (tl.program_id(0) * A.heads + head).to(tl.int64)
    indices = (matrix * length + positions[:, None]) * length + positions[None, :]
    return compute_dropout_scale(dropout, run, indices)


@triton.jit
def _get_max_weight(dropout):
    bound = tl.full((), _MAX_WEIGHT, tl.float32)
    if dropout is not None:
        bound /= 1 - dropout[2]
    return bound


@triton.jit
def _short_attention_block_kernel(
    x_ptr, sum_ptr, out_ptr, mixed_ptr, norm, first, second, dropout, weight_dropout, length,
    C: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    run, start, tile = _locate_sequence(length, C)
    x, norm = load_tile(x_ptr + start, tile), load_norm(norm, run, C.width, C.block_width)
    update = tl.zeros_like(x) + load_second_bias(second, run, C)
    y = compute_branch_input(x, norm, C)
    for first_head in range(0, A.heads, A.heads_per_slab):
        slab = _get_slab(first_head, 0, C, A)
        layers = _load_projections(first, run, first_head, C, A)
        second_weight = load_second_weight(second, run, slab, C)
        q = apply_first_layer(y, layers[0], C)
        keys = split(apply_first_layer(y, layers[1], C), A.method)
        values = split(apply_first_layer(y, layers[2], C), A.method)
        q_bound, mixed = compute_bound(q), tl.zeros_like(q)
        for head in range(A.heads_per_slab):
            queries = split_bounded(_mask_head(q, 0.0, head, A), q_bound, A.method)
            weights, inverse_sums = _compute_exponentials(queries, keys, length, C, A)
            if weight_dropout is not None:
                weights *= _compute_keep_scale(weight_dropout, run, first_head + head, length, C, A)
            factor = split_bounded(weights, _get_max_weight(weight_dropout), A.method)
            mixed = _mask_head(multiply(factor, values, A.method) * inverse_sums, mixed, head, A)
        store_tile(mixed_ptr + start, _index_mixed(slab, length, C), mixed)
        update += dot(mixed, second_weight, C.method)
    store_block_output(x, update, sum_ptr + start, out_ptr + start, tile, norm, dropout, run, C)


@triton.jit
def _backpropagate_heads(
    q, k, v, mixed_grad, dropout, run, first_head, length, C: tl.constexpr, A: tl.constexpr
):
    """Return the gradients of one slab's queries, keys and values."""
    q_bound, v_bound, grad_bound = compute_bound(q), compute_bound(v), compute_bound(mixed_grad)
    all_queries, keys = split_bounded(q, q_bound, A.method), split(k, A.method)
    values = split_bounded(v, v_bound, A.method)
    all_grads = split_bounded(mixed_grad, grad_bound, A.method)
    max_weight = _get_max_weight(dropout)
    # `logits_grad` is in units of `_MAX_WEIGHT` and of the scales of the values and gradients.
    logits_grad_unit = values[1] * all_grads[1] / _MAX_WEIGHT
    logits_grad_bound = grad_bound / all_grads[1] * (v_bound / values[1]) * A.head_dim * max_weight
    q_grad, k_grad, v_grad = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
    for head in range(A.heads_per_slab):
        queries = split_bounded(_mask_head(q, 0.0, head, A), q_bound, A.method)
        exponentials, inverse_sums = _compute_exponentials(queries, keys, length, C, A)
        weights = exponentials * (inverse_sums * _MAX_WEIGHT)
        grads = split_bounded(_mask_head(mixed_grad, 0.0, head, A), grad_bound, A.method)
        kept_weights, weights_grad = weights, multiply_planes(grads, transpose(values), A.method)
        if dropout is not None:
            scale = _compute_keep_scale(dropout, run, first_head + head, length, C, A)
            kept_weights, weights_grad = weights * scale, weights_grad * scale
        kept = transpose(split_bounded(kept_weights, max_weight, A.method))
        v_grad = _mask_head(multiply(kept, all_grads, A.method), v_grad, head, A)
        mean_grad = tl.sum(weights * weights_grad, 1, keep_dims=True) / _MAX_WEIGHT
        factor = split_bounded(weights * (weights_grad - mean_grad), logits_grad_bound, A.method)
        k_grad = _mask_head(multiply(transpose(factor), all_queries, A.method), k_grad, head, A)
        q_grad = _mask_head(multiply(factor, keys, A.method), q_grad, head, A)
    unit = logits_grad_unit * A.scale
    return q_grad * unit, k_grad * unit, v_grad / _MAX_WEIGHT


@triton.jit
def _short_attention_block_backward_kernel(
    x_ptr, sum_ptr, mixed_ptr, out_grad_ptr, x_grad_ptr, norm_grads, first_grads, second_grads,
    norm, first, second, dropout, weight_dropout, length, C: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """The queries, keys, values and attention weights are computed again from the input."""
    run, start, tile = _locate_sequence(length, C)
    part = run * tl.num_programs(0) + tl.program_id(0)
    x, norm = load_tile(x_ptr + start, tile), load_norm(norm, run, C.width, C.block_width)
    sum_grad, update_grad = backpropagate_block_output(
        sum_ptr + start, out_grad_ptr + start, tile, norm, dropout, norm_grads, second_grads,
        run, part, C,
    )  # fmt: skip
    y, y_grad = compute_branch_input(x, norm, C), tl.zeros_like(x)
    for first_head in range(0, A.heads, A.heads_per_slab):
        slab = _get_slab(first_head, 0, C, A)
        mixed = load_tile(mixed_ptr + start, _index_mixed(slab, length, C))
        second_weight = load_second_weight(second, run, slab, C)
        layers = _load_projections(first, run, first_head, C, A)
        mixed_grad = backpropagate_second_layer(
            mixed, update_grad, second_weight, second_grads, part, slab, C
        )
        q = apply_first_layer(y, layers[0], C)
        k = apply_first_layer(y, layers[1], C)
        v = apply_first_layer(y, layers[2], C)
        grads = _backpropagate_heads(
            q, k, v, mixed_grad, weight_dropout, run, first_head, length, C, A
        )
        for index in tl.static_range(3):
            y_grad += backpropagate_first_layer(
                y, grads[index], layers[index][0], first_grads, part,
                _get_slab(first_head, index, C, A), C,
            )  # fmt: skip
    store_block_input_gradient(
        x, x_grad_ptr + start, tile, sum_grad, y_grad, norm, norm_grads, part, C
    )


class _ShortAttentionBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: FusedBlock,
        config: _HeadConfig,
        warps: int,
        length: int,
        dropout: Dropout | None,
        x: Tensor,
        *_: Tensor,
    ) -> Tensor:
        x = make_dense(x)
        ctx.block, ctx.warps, ctx.grid = block, warps, (x.shape[2] // length, len(x))
        ctx.arguments = *block.arguments, pass_dropout(dropout), length, block.config, config
        residual_sum, out = block.allocate_outputs(x)
        mixed = torch.empty_like(x)
        launch(
            _short_attention_block_kernel, ctx.grid, x, residual_sum, out, mixed, *ctx.arguments,
            warps=warps,
        )  # fmt: skip
        ctx.save_for_backward(x, residual_sum, mixed)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, residual_sum, mixed = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        grads, grad_arguments = ctx.block.allocate_gradients(ctx.grid[0])
        launch(
            _short_attention_block_backward_kernel, ctx.grid, x, residual_sum, mixed,
            make_dense(out_grad), x_grad, *grad_arguments, *ctx.arguments, warps=ctx.warps,
        )  # fmt: skip
        return None, None, None, None, None, x_grad, *grads.get_autograd_results()


def short_attention_block(
    tiles: ShortAttentionTiles,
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
    assert not rotary
    head_dim, block_tokens = x.shape[1] // heads, get_block_size(length)
    block_units = get_block_size(head_dim)
    block = FusedBlock(residual, (*qkv, *output), block_tokens, block_units, tiles.plane_type)
    heads_per_slab = max(n for n in range(1, block_units // head_dim + 1) if heads % n == 0)
    config = _HeadConfig(
        get_method("fp16"), heads, head_dim, heads_per_slab, head_dim**-0.5, causal,
        length == block_tokens,
    )  # fmt: skip
    return _ShortAttentionBlock.apply(
        block, config, tiles.warps, length, dropout, x.float(), *block.parameters
    )
