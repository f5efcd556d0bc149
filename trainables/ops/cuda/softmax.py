"""Device functions for one tile of softmax attention within one sequence, and its gradients.

Rows are queries and columns are keys, except in the key gradient, where they swap. Each row has one
owner, so nothing needs atomics. With `use_fma`, each thread owns a row and multiplies in fp32;
tensor cores would pad a narrow head to 16 channels.

A head's vectors are a tuple of `part_count` tiles: one tile of all dimensions for tensor cores, or
with `use_fma` one for each dimension, which keeps a row in one thread in any version of Triton.

`sequence` is (channel stride, readable positions, length, run, index in the batch). The pointers
are those of the sequence's first token in channel 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from trainables.ops.cuda.hashing import compute_dropout_scale
from trainables.ops.cuda.products import dot, get_method
from trainables.ops.cuda.tiles import LOG2_E, get_block_size, load_tile, store_tile


class AttentionTiles(NamedTuple):
    """Maximum block sizes and launch options."""

    rows: int
    columns: int
    warps: int
    plane_type: str
    use_fma: bool = False


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    head_dim: int
    scale: float
    causal: bool
    method: str
    use_fma: bool
    has_whole_blocks: bool
    """Whether the blocks of columns end with the sequence, so that they need no mask."""
    block_rows: int
    block_columns: int
    block_dim: int
    part_count: int
    unroll_factor: int

    @classmethod
    def from_tiles(
        cls, tiles: AttentionTiles, width: int, heads: int, length: int, causal: bool
    ) -> "AttentionConfig":
        head_dim = width // heads
        if tiles.use_fma:
            blocks = tiles.rows, 4, 1, head_dim, tiles.columns // 4  # Four floats are one load.
        else:
            rows, columns = (get_block_size(length, maximum) for maximum in tiles[:2])
            blocks = rows, columns, get_block_size(head_dim), 1, 1
        options = get_method(tiles.plane_type), tiles.use_fma, length % blocks[1] == 0
        return cls(heads, head_dim, head_dim**-0.5, causal, *options, *blocks)

    def count_tiles(self, position_count: int) -> int:
        """Return the number of row tiles in one sequence."""
        if self.use_fma:
            return int(triton.cdiv(self.heads * position_count, self.block_rows))
        return self.heads * int(triton.cdiv(position_count, self.block_rows))


@triton.jit
def _locate_rows(tile, sequence, C: tl.constexpr):
    """Return the head, the positions, and the range of positions that causal masking can use."""
    position_count = sequence[1]
    if C.use_fma:
        indices = tile * C.block_rows + tl.arange(0, C.block_rows)
        head = tl.minimum(indices // position_count, C.heads - 1)
        rows, first, end = indices - head * position_count, 0, sequence[2]
    else:
        tiles_per_head = tl.cdiv(position_count, C.block_rows)
        head, first = tile // tiles_per_head, tile % tiles_per_head * C.block_rows
        rows = first + tl.arange(0, C.block_rows)
        end = tl.minimum(first + C.block_rows, sequence[2])
    return head, rows, first, end


@triton.jit
def _index_rows(head, rows, part, sequence, C: tl.constexpr):
    dims = part + tl.arange(0, C.block_dim)[None, :]
    offsets = (head * C.head_dim * sequence[0] + rows)[:, None] + dims * sequence[0]
    return offsets, (rows[:, None] < sequence[1]) & (dims < C.head_dim)


@triton.jit
def _load_rows(ptr, head, rows, sequence, C: tl.constexpr):
    parts = ()
    for part in tl.static_range(C.part_count):
        parts += (load_tile(ptr, _index_rows(head, rows, part, sequence, C)).to(tl.float32),)
    return parts


@triton.jit
def _store_rows(ptr, parts, scale, head, rows, sequence, C: tl.constexpr):
    for part in tl.static_range(C.part_count):
        store_tile(ptr, _index_rows(head, rows, part, sequence, C), parts[part] * scale)


@triton.jit
def _make_accumulators(C: tl.constexpr):
    parts = ()
    for _ in tl.static_range(C.part_count):
        parts += (tl.zeros((C.block_rows, C.block_dim), tl.float32),)
    return parts


@triton.jit
def _load_columns(ptr, head, columns, sequence, C: tl.constexpr):
    """Return (columns, dims), or with `use_fma` (rows, columns) parts: rows differ in head."""
    if C.use_fma:
        parts = ()
        for dim in tl.static_range(C.head_dim):
            parts += (_load_channel(ptr, head * C.head_dim + dim, columns, sequence, C),)
    else:
        parts = _load_rows(ptr, head, columns, sequence, C)
    return parts


@triton.jit
def _load_channel(ptr, channel, columns, sequence, C: tl.constexpr):
    """Return one value for each column, of one channel or with `use_fma` of each row's own."""
    if C.use_fma:
        channel = channel[:, None]
    offsets = channel * sequence[0] + columns[None, :]
    if C.has_whole_blocks:
        values = tl.load(ptr + offsets)
    else:
        values = tl.load(ptr + offsets, columns[None, :] < sequence[1], 0.0)
    return values.to(tl.float32)


@triton.jit
def _contract_dims(row_parts, column_parts, C: tl.constexpr):
    """Return the (rows, columns) dot products."""
    if C.use_fma:
        result = row_parts[0] * column_parts[0]
        for dim in tl.static_range(1, C.head_dim):
            result += row_parts[dim] * column_parts[dim]
    else:
        result = dot(row_parts[0], tl.trans(column_parts[0]), C.method)
    return result


@triton.jit
def _add_weighted_columns(accumulators, rescale, weights, column_parts, C: tl.constexpr):
    """Return accumulators * rescale + weights @ columns."""
    parts = ()
    for part in tl.static_range(C.part_count):
        accumulator = accumulators[part] * rescale
        if C.use_fma:
            parts += (accumulator + tl.sum(weights * column_parts[part], 1, keep_dims=True),)
        else:
            parts += (accumulator + dot(weights, column_parts[part], C.method),)
    return parts


@triton.jit
def _compute_logits(row_values, column_values, queries, keys, sequence, C: tl.constexpr):
    """Return the masked logits in base 2. `queries` and `keys` are positions that broadcast."""
    logits = _contract_dims(row_values, column_values, C) * (C.scale * LOG2_E)
    if C.causal:
        logits = tl.where(keys <= queries, logits, float("-inf"))
    if not C.has_whole_blocks:
        logits = tl.where(keys < sequence[2], logits, float("-inf"))
    return logits


@triton.jit
def _compute_keep_scale(dropout, head, queries, keys, sequence, C: tl.constexpr):
    length, run, index = sequence[2], sequence[3], sequence[4]
    if C.use_fma:
        head = head[:, None]
    matrix = (index * C.heads + head).to(tl.int64)
    return compute_dropout_scale(dropout, run, (matrix * length + queries) * length + keys)


@triton.jit
def attend_tile(qkv_ptr, out_ptr, log_sums_ptr, dropout, tile, sequence, C: tl.constexpr):
    """Write the output and the log-sum-exp of one tile of queries, by online softmax."""
    head, rows, _, end = _locate_rows(tile, sequence, C)
    part_stride = C.heads * C.head_dim * sequence[0]
    q = _load_rows(qkv_ptr, head, rows, sequence, C)
    maximum = tl.full((C.block_rows,), float("-inf"), tl.float32)
    total = tl.zeros((C.block_rows,), tl.float32)
    out = _make_accumulators(C)
    for block in tl.range(
        tl.cdiv(end if C.causal else sequence[2], C.block_columns),
        loop_unroll_factor=C.unroll_factor,
    ):
        columns = block * C.block_columns + tl.arange(0, C.block_columns)
        k = _load_columns(qkv_ptr + part_stride, head, columns, sequence, C)
        v = _load_columns(qkv_ptr + 2 * part_stride, head, columns, sequence, C)
        logits = _compute_logits(q, k, rows[:, None], columns[None, :], sequence, C)
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        maximum, total = new_maximum, total * rescale + tl.sum(weights, 1)
        if dropout is not None:
            weights *= _compute_keep_scale(
                dropout, head, rows[:, None], columns[None, :], sequence, C
            )
        out = _add_weighted_columns(out, rescale[:, None], weights, v, C)
    _store_rows(out_ptr, out, 1 / total[:, None], head, rows, sequence, C)
    tl.store(log_sums_ptr + head * sequence[0] + rows, maximum + tl.log2(total), rows < sequence[1])


@triton.jit
def backpropagate_queries(
    qkv_ptr, out_ptr, log_sums_ptr, out_grad_ptr, row_dots_ptr, qkv_grad_ptr,
    dropout, tile, sequence, C: tl.constexpr,
):  # fmt: skip
    """Write the gradient of one tile of queries, and `row_dots`: out . out_grad for each query."""
    head, rows, _, end = _locate_rows(tile, sequence, C)
    part_stride = C.heads * C.head_dim * sequence[0]
    q = _load_rows(qkv_ptr, head, rows, sequence, C)
    out_grad = _load_rows(out_grad_ptr, head, rows, sequence, C)
    out, row_dots = (
        _load_rows(out_ptr, head, rows, sequence, C),
        tl.zeros((C.block_rows,), tl.float32),
    )
    for part in tl.static_range(C.part_count):
        row_dots += tl.sum(out[part] * out_grad[part], 1)
    tl.store(row_dots_ptr + head * sequence[0] + rows, row_dots, rows < sequence[1])
    log_sums = tl.load(log_sums_ptr + head * sequence[0] + rows, rows < sequence[1], 0.0)
    q_grad = _make_accumulators(C)
    for block in tl.range(
        tl.cdiv(end if C.causal else sequence[2], C.block_columns),
        loop_unroll_factor=C.unroll_factor,
    ):
        columns = block * C.block_columns + tl.arange(0, C.block_columns)
        k = _load_columns(qkv_ptr + part_stride, head, columns, sequence, C)
        v = _load_columns(qkv_ptr + 2 * part_stride, head, columns, sequence, C)
        logits = _compute_logits(q, k, rows[:, None], columns[None, :], sequence, C)
        weights_grad = _contract_dims(out_grad, v, C)
        if dropout is not None:
            weights_grad *= _compute_keep_scale(
                dropout, head, rows[:, None], columns[None, :], sequence, C
            )
        logits_grad = tl.exp2(logits - log_sums[:, None]) * (weights_grad - row_dots[:, None])
        q_grad = _add_weighted_columns(q_grad, 1.0, logits_grad, k, C)
    _store_rows(qkv_grad_ptr, q_grad, C.scale, head, rows, sequence, C)


@triton.jit
def backpropagate_keys(
    qkv_ptr, log_sums_ptr, out_grad_ptr, row_dots_ptr, qkv_grad_ptr,
    dropout, tile, sequence, C: tl.constexpr,
):  # fmt: skip
    """Write the gradients of one tile of keys and values. It needs `row_dots` of every query."""
    head, rows, first, _ = _locate_rows(tile, sequence, C)
    part_stride = C.heads * C.head_dim * sequence[0]
    k = _load_rows(qkv_ptr + part_stride, head, rows, sequence, C)
    v = _load_rows(qkv_ptr + 2 * part_stride, head, rows, sequence, C)
    k_grad = _make_accumulators(C)
    v_grad = _make_accumulators(C)
    first_block = first // C.block_columns if C.causal else 0
    for block in tl.range(
        first_block, tl.cdiv(sequence[2], C.block_columns), loop_unroll_factor=C.unroll_factor
    ):
        columns = block * C.block_columns + tl.arange(0, C.block_columns)
        q = _load_columns(qkv_ptr, head, columns, sequence, C)
        out_grad = _load_columns(out_grad_ptr, head, columns, sequence, C)
        logits = _compute_logits(k, q, columns[None, :], rows[:, None], sequence, C)
        weights = tl.exp2(logits - _load_channel(log_sums_ptr, head, columns, sequence, C))
        kept_weights, weights_grad = weights, _contract_dims(v, out_grad, C)
        if dropout is not None:
            scale = _compute_keep_scale(dropout, head, columns[None, :], rows[:, None], sequence, C)
            kept_weights, weights_grad = weights * scale, weights_grad * scale
        v_grad = _add_weighted_columns(v_grad, 1.0, kept_weights, out_grad, C)
        row_dots = _load_channel(row_dots_ptr, head, columns, sequence, C)
        k_grad = _add_weighted_columns(k_grad, 1.0, weights * (weights_grad - row_dots), q, C)
    _store_rows(qkv_grad_ptr + part_stride, k_grad, C.scale, head, rows, sequence, C)
    _store_rows(qkv_grad_ptr + 2 * part_stride, v_grad, 1.0, head, rows, sequence, C)
