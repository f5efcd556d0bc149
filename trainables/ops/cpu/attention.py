"""Softmax attention on a tile, one head of one sequence at a time.

A sequence's last strip extends into the next sequence, whose own pass then overwrites it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from trainables.ops.backend import MAX_SAVED_WEIGHTS
from trainables.ops.cpu.dropout import MaskConfig, get_keys, get_mask_config, record_mask
from trainables.ops.cpu.elementwise import clear_padding
from trainables.ops.cpu.matmul import record_contraction
from trainables.ops.cpu.memory import STRIP
from trainables.ops.cpu.narrow_softmax import make_attend_narrow_backward
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.simd import WIDTH
from trainables.ops.cpu.softmax import make_attend, make_attend_backward
from trainables.ops.cpu.tiling import Backward, Parameter, TiledOperation, apply_tiled
from trainables.ops.operations import Dropout
from trainables.ops.parameters import round_up

_MAX_QUERIES = 128
"""The queries whose weights are recomputed at a time."""


class Head(NamedTuple):
    """One head of one sequence."""

    row: int
    width: int
    first_token: int

    def select(self, tile: View) -> View:
        return tile.at(self.row, self.first_token, self.width)

    def select_qkv(self, tile: View) -> list[View]:
        return list(map(self.select, tile.split(3)))


def list_heads(program: Program, qkv: View, heads: int, length: int) -> Iterator[Head]:
    if qkv.row_count % (3 * heads):
        raise ValueError(f"qkv has {qkv.row_count} channels; expected a multiple of 3 x {heads}")
    width = qkv.row_count // 3 // heads
    for first_token, head in itertools.product(range(0, program.token_count, length), range(heads)):
        yield Head(head * width, width, first_token)


def clear_overrun(program: Program, length: int, *tiles: View) -> None:
    """Zero the columns into which the last sequence's last strip extends."""
    for tile in tiles if length % STRIP else ():
        clear_padding(program, tile)


class _Attention:
    """The buffers and the calls of one attention layer."""

    def __init__(
        self,
        program: Program,
        qkv: View,
        heads: int,
        length: int,
        causal: bool,
        dropout: tuple[View, MaskConfig] | None,
    ) -> None:
        self.program, self.qkv, self.dropout = program, qkv, dropout
        self.head_count, self.length, self.causal = heads, length, causal
        self.heads = list(list_heads(program, qkv, heads, length))
        self.end = round_up(length, STRIP)
        self.width = width = self.heads[0].width
        self.group = next(size for size in (4, 3, 2, 1) if width % size == 0)
        self.is_narrow, self.shape = width == self.group, (width, length, causal)
        saves_weights = program.has_backward and heads * length <= MAX_SAVED_WEIGHTS
        self.query_count = count = self.end if saves_weights else min(self.end, _MAX_QUERIES)
        self.query_ranges = [(i, min(i + count, self.end)) for i in range(0, length, count)]
        self.out = program.allocate(qkv.row_count // 3, is_saved=True)
        self.inverse_sums = program.allocate(heads, is_saved=True)
        self.saved = {head: self._allocate_weights(True) for head in self.heads if saves_weights}

    def _allocate_weights(self, is_saved: bool = False) -> View:
        return self.program.allocate(self.length, self.query_count, is_saved)

    def _allocate_scratch(self) -> None:
        self.weights, self.mask = self._allocate_weights(), self._allocate_weights()
        self.strips = [self.program.allocate(size, STRIP) for size in (self.width, self.length)]

    def _select_outputs(self, head: Head) -> tuple[View, View]:
        return head.select(self.out), self.inverse_sums.at(head.row // self.width, head.first_token)

    def _record_queries(self, head: Head, start: int, end: int) -> None:
        length, head_count = self.length, self.head_count
        if self.dropout:
            first_row = head.first_token * head_count + head.row // self.width * length + start
            steps = head_count * length, first_row * length, 1, length
            record_mask(self.program, self.mask, *self.dropout, steps, end - start)
        weights, mask = self.saved.get(head, self.weights).at(0, -start), self.mask.at(0, -start)
        views = *self._select_outputs(head), weights, *head.select_qkv(self.qkv), mask, *self.strips
        routine = make_attend(self.group, self.is_narrow, bool(self.dropout))
        self.program.call(routine, *views, *self.shape, start, end)

    def record_forward(self) -> View:
        self._allocate_scratch()
        clear_overrun(self.program, self.length, self.qkv, self.out)
        for head, (start, end) in itertools.product(self.heads, self.query_ranges):
            self._record_queries(head, start, end)
        return self.out

    def _generate_backward_ranges(self) -> Iterator[tuple[Head, View, int, int]]:
        """Yield each head and range of queries, with their weights, which it may recompute."""
        # The last queries come first, because they reach every key.
        for head, (start, end) in itertools.product(self.heads, self.query_ranges[::-1]):
            if not self.saved:
                self._record_queries(head, start, end)
            yield head, self.saved.get(head, self.weights), start, end

    def _record_narrow_backward(self, d_out: View, d_qkv: View, mask_scale: float) -> None:
        routine = make_attend_narrow_backward(self.width, bool(self.dropout))
        scratch = self.strips[1], self.program.allocate(self.length, 2 * self.width * WIDTH)
        for head, weights, start, end in self._generate_backward_ranges():
            views = *head.select_qkv(d_qkv), *head.select_qkv(self.qkv), weights.at(0, -start)
            views += head.select(d_out), *self._select_outputs(head), *scratch
            self.program.call(routine, *views, mask_scale, self.length, self.causal, start, end)

    def _record_wide_backward(self, d_out: View, d_qkv: View, mask_scale: float) -> None:
        program, routine = self.program, make_attend_backward(self.group, bool(self.dropout))
        d_sums = program.allocate(self.width, self.query_count)
        d_scores, kept = self._allocate_weights(), self._allocate_weights()
        for head, weights, start, end in self._generate_backward_ranges():
            (q, k, v), (d_q, d_k, d_v) = head.select_qkv(self.qkv), head.select_qkv(d_qkv)
            by_query = (view.at(0, -start) for view in (d_scores, d_sums, kept, weights))
            inputs = head.select(d_out), *self._select_outputs(head), k, v, mask_scale
            program.call(routine, d_q, *by_query, *inputs, *self.shape, start, end)
            key_count, diagonal = (end, start) if self.causal else (self.length, None)
            for gradient, left, right, scale in (
                (d_k, q.at(0, start), d_scores, 1 / math.sqrt(self.width)),
                (d_v, d_sums, kept if self.dropout else weights, 1.0),
            ):
                operands = gradient, left, right.at(0, 0, key_count), end - start
                record_contraction(program, *operands, scale, end < self.end, diagonal)

    def record_backward(self, d_out: View) -> View:
        self._allocate_scratch()
        d_qkv = self.program.allocate(self.qkv.row_count)
        clear_overrun(self.program, self.length, d_out, d_qkv)
        record = self._record_narrow_backward if self.is_narrow else self._record_wide_backward
        record(d_out, d_qkv, 1 / (1 - self.dropout[1].rate) if self.dropout else 1.0)
        return d_qkv


def record_attention(
    program: Program,
    qkv: View,
    parameters: Sequence[Parameter],
    heads: int,
    length: int,
    causal: bool,
    dropout: MaskConfig | None,
) -> tuple[View, Backward]:
    """`qkv` must be saved, and the result is. `parameters` ends with the keys of `dropout`."""
    keyed_dropout = dropout and (parameters[-1].values, dropout)
    layer = _Attention(program, qkv, heads, length, causal, keyed_dropout)
    return layer.record_forward(), layer.record_backward


def attention(
    qkv: Tensor, heads: int, length: int, causal: bool, dropout: Dropout | None = None
) -> Tensor:
    options = heads, length, causal, get_mask_config(dropout)
    operation = TiledOperation(record_attention, options, length, qkv.shape[1] * length)
    return apply_tiled(operation, qkv, *get_keys(dropout))
