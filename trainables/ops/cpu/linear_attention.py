"""Linear attention on a tile, as masked matrix products."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trainables.ops.cpu.attention import clear_overrun, list_heads
from trainables.ops.cpu.matmul import record_contraction, record_product
from trainables.ops.cpu.memory import STRIP
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.tiling import Backward, Parameter, TiledOperation, apply_tiled
from trainables.ops.parameters import round_up


def _record_linear_attention(
    program: Program, qkv: View, _: Sequence[Parameter], heads: int, length: int
) -> tuple[View, Backward]:
    instances, columns = list(list_heads(program, qkv, heads, length)), round_up(length, STRIP)
    keys, queries = np.ogrid[:length, :columns]
    mask = program.add_constant((keys < queries) * (queries < length) / np.maximum(queries, 1))

    def record_weights(weights: View, keys: View, queries: View) -> View:
        record_product(program, weights, keys, queries, True, factor=mask, column_count=columns)
        return weights

    out, weights = program.allocate(qkv.row_count // 3), program.allocate(length, columns)
    clear_overrun(program, length, qkv)
    for head in instances:
        q, k, v = head.select_qkv(qkv)
        record_weights(weights, k, q)
        record_product(program, head.select(out), v, weights, column_count=columns)

    def record_backward(d_out: View) -> View:
        d_qkv, weights = program.allocate(qkv.row_count), program.allocate(length, columns)
        clear_overrun(program, length, d_out)
        for head in instances:
            (q, k, v), (d_q, d_k, d_v) = head.select_qkv(qkv), head.select_qkv(d_qkv)
            grad = head.select(d_out)
            record_product(program, d_q, k, record_weights(weights, v, grad), column_count=columns)
            record_contraction(program, d_k, q, weights, columns, diagonal=0)
            record_weights(weights, k, q)
            record_contraction(program, d_v, grad, weights, columns, diagonal=0)
        return d_qkv

    return out, record_backward


def linear_attention(qkv: Tensor, heads: int, length: int) -> Tensor:
    work = qkv.shape[1] * length
    return apply_tiled(TiledOperation(_record_linear_attention, (heads, length), length, work), qkv)
