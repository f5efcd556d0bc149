"""The operations on a sequence's positions: adding their embeddings, and selecting some."""

from typing import Any

import torch
from torch import Tensor

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import Matrix, get_pointer
from trainables.ops.cpu.tensors import launch_per_run, make_contiguous
from trainables.ops.parameters import claim_gradient


@Routine
def _add_table(out: Matrix, x: Matrix, table: Matrix, length: int) -> None:
    for channel in range(table.stride):
        embeddings = get_pointer(table, 0, channel)
        for first in range(0, x.stride, length):
            sums, values = get_pointer(out, channel, first), get_pointer(x, channel, first)
            for position in range(length):
                sums[position] = values[position] + embeddings[position * table.stride]


@Routine
def _sum_sequences(d_table: Matrix, d_out: Matrix, length: int, table_length: int) -> None:
    for channel in range(d_table.stride):
        sums, terms = get_pointer(d_table, 0, channel), get_pointer(d_out, channel, 0)
        for position in range(table_length):
            total = 0.0
            for token in range(position, d_out.stride if position < length else 0, length):
                total += terms[token]
            sums[position * d_table.stride] = total


class _AddPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, length: int) -> Tensor:
        ctx.table, ctx.length, out = table, length, x.new_empty(x.shape)
        launch_per_run(_add_table, out, make_contiguous(x), make_contiguous(table), length)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        d_table, lengths = claim_gradient(ctx.table), (ctx.length, ctx.table.shape[1])
        launch_per_run(_sum_sequences, d_table, make_contiguous(d_out), *lengths)
        return d_out, d_table, None


def add_positions(x: Tensor, table: Tensor, length: int) -> Tensor:
    if table.shape[1] < length or table.shape[2] != x.shape[1] or x.shape[2] % length:
        found = f"table has shape {tuple(table.shape)}, and x {tuple(x.shape)}"
        raise ValueError(f"{found}; expected equal channels and sequences of length {length}")
    return _AddPositions.apply(x, table, length)


@Routine
def _gather_tokens(out: Matrix, x: Matrix, count: int, length: int, stride: int) -> None:
    """`count` is the number of sequences times that of channels."""
    selected_count = (length + stride - 1) // stride
    for i in range(count):
        selected, values = get_pointer(out, 0, i * selected_count), get_pointer(x, 0, i * length)
        for j in range(selected_count):
            selected[j] = values[j * stride]


@Routine
def _scatter_tokens(out: Matrix, x: Matrix, count: int, length: int, stride: int) -> None:
    selected_count = (length + stride - 1) // stride
    for i in range(count):
        values, selected = get_pointer(out, 0, i * length), get_pointer(x, 0, i * selected_count)
        for j in range(length):
            values[j] = 0
        for j in range(selected_count):
            values[j * stride] = selected[j]


class _SelectPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: int, stride: int) -> Tensor:
        sequence_count = x.shape[2] // length
        ctx.shape, ctx.sizes = x.shape, (x.shape[1] * sequence_count, length, stride)
        out = x.new_empty(*x.shape[:2], sequence_count * len(range(0, length, stride)))
        launch_per_run(_gather_tokens, out, make_contiguous(x), *ctx.sizes)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        d_x = d_out.new_empty(ctx.shape)
        launch_per_run(_scatter_tokens, d_x, make_contiguous(d_out), *ctx.sizes)
        return d_x, None, None


def select_positions(x: Tensor, length: int, stride: int) -> Tensor:
    if x.shape[2] % length:
        raise ValueError(f"{x.shape[2]} tokens are not a multiple of length = {length}")
    return _SelectPositions.apply(x, length, stride)
