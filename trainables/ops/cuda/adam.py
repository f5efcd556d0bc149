"""Adam for the parameters of every run in one launch. It adds the gradients' partial sums.

A weight whose gradient is deferred and has no splits is updated by that product instead.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.tiles import launch
from trainables.ops.cuda.update import (
    UNALIGNED_SETTINGS,
    load_state,
    pass_settings,
    store_updated_state,
)
from trainables.ops.parameters import Gradients
from trainables.ops.reference import AdamConfig

_BLOCK = 512


@triton.jit
def _read_entry(table_ptr, BLOCK: tl.constexpr):
    """Return this program's entry, its columns, and the number of those that exist."""
    entry_ptr = table_ptr + 5 * tl.program_id(0)
    columns = tl.multiple_of(tl.load(entry_ptr), 16) + tl.arange(0, BLOCK)
    return entry_ptr, columns, tl.multiple_of(tl.load(entry_ptr + 1), 16)


@triton.jit
def _add_partial_sums(entry_ptr, count, run, BLOCK: tl.constexpr):
    grad_ptr = tl.multiple_of(tl.load(entry_ptr + 2).to(tl.pointer_type(tl.float32)), 16)
    split_count, split_stride = tl.load(entry_ptr + 3), tl.multiple_of(tl.load(entry_ptr + 4), 16)
    indices = tl.arange(0, BLOCK)
    grad_ptr += run * split_count * split_stride
    grad = tl.zeros((BLOCK,), tl.float32)
    for first_split in range(0, split_count, 4):
        for split in tl.static_range(4):  # Unrolled, so that the loads overlap.
            split_ptr = grad_ptr + (first_split + split) * split_stride
            limit = tl.where(first_split + split < split_count, count, 0)
            grad += tl.load(split_ptr + indices, indices < limit, 0.0)
    return grad


@triton.jit
def _sum_gradients_kernel(out_ptr, table_ptr, row_size, BLOCK: tl.constexpr):
    run = tl.program_id(1).to(tl.int64)
    entry_ptr, columns, count = _read_entry(table_ptr, BLOCK)
    grad = _add_partial_sums(entry_ptr, count, run, BLOCK)
    tl.store(out_ptr + run * row_size + columns, grad, tl.arange(0, BLOCK) < count)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED_SETTINGS)
def _adam_kernel(
    state, lr_ptr, decay_ptr, step_ptr, constants, decay_mask_ptr, source_ptr,
    HAS_TABLE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`source_ptr` is the table of partial sums if HAS_TABLE, and otherwise the gradients."""
    run, row_size = tl.program_id(1).to(tl.int64), state[3]
    if HAS_TABLE:
        entry_ptr, columns, count = _read_entry(source_ptr, BLOCK)
        mask = tl.arange(0, BLOCK) < count
        values = load_state(state, run, columns, mask)
        grad = _add_partial_sums(entry_ptr, count, run, BLOCK)
    else:
        columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = columns < row_size
        values = load_state(state, run, columns, mask)
        grad = tl.load(source_ptr + run * row_size + columns, mask)
    decay_mask = 1.0 if decay_mask_ptr is None else tl.load(decay_mask_ptr + columns, mask)
    settings = lr_ptr, decay_ptr, step_ptr, constants
    store_updated_state(state, run, columns, mask, values, grad, decay_mask, settings)


def _build_table(partial_sums: list[Tensor], omitted: frozenset[int]) -> Tensor:
    """Return (weight offset, elements left, gradient address, splits, split stride) rows."""
    entries, offset = [], 0
    for index, sums in enumerate(partial_sums):
        _, split_count, size = sums.shape
        for start in range(0, 0 if index in omitted else size, _BLOCK):
            address = sums.data_ptr() + start * sums.element_size()
            entries.append((offset + start, size - start, address, split_count, size))
        offset += size
    return torch.tensor(entries).to(partial_sums[0].device, non_blocking=True)


def _get_table(gradients: Gradients, omitted: frozenset[int] = frozenset()) -> Tensor:
    """Return the table of all parameters but those at the indices `omitted`."""
    partial_sums = gradients.collect_partial_sums()
    assert [sums.shape[2] for sums in partial_sums] == gradients.layout.padded_sizes
    key = omitted, *((sums.data_ptr(), sums.shape[1]) for sums in partial_sums)
    if key not in gradients.optimizer_cache:
        gradients.optimizer_cache = {key: _build_table(partial_sums, omitted)}
    return gradients.optimizer_cache[key]


def sum_gradients(weights: Tensor, gradients: Gradients) -> Tensor:
    table, out = _get_table(gradients), torch.empty_like(weights)
    launch(_sum_gradients_kernel, (len(table), len(out)), out, table, out.shape[1], _BLOCK)
    return out


def _delegate_updates(
    gradients: Gradients, buffers: Sequence[Tensor], settings: Any, decay_mask: Tensor | None
) -> frozenset[int]:
    """Let deferred products update their weights, and return the indices of those weights."""
    indices = []
    offsets = itertools.accumulate(gradients.layout.padded_sizes, initial=0)
    for index, (buffer, offset) in enumerate(zip(gradients.buffers, offsets, strict=False)):
        product, has_other_terms = buffer.deferred, gradients.autograd_results[index] is not None
        if product and product.can_update and not has_other_terms:
            state = *(values[:, offset:] for values in buffers), buffers[0].stride(0)
            product.update = state, *settings, None if decay_mask is None else decay_mask[offset:]
            product.is_update_early = gradients.updates_early
            indices.append(index)
    return frozenset(indices)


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
    buffers, settings = (weights, exp_avg, exp_avg_sq), pass_settings(lr, decay, step, config)
    run_count, row_size = weights.shape
    if isinstance(gradients, Tensor):
        source, program_count = gradients, triton.cdiv(row_size, _BLOCK)
    else:
        source = _get_table(gradients, _delegate_updates(gradients, buffers, settings, decay_mask))
        program_count = len(source)
    launch(
        _adam_kernel, (program_count, run_count), (*buffers, row_size), *settings, decay_mask,
        source, source is not gradients, _BLOCK,
    )  # fmt: skip
