"""Dropout masks, with the draws of `operations.apply_dropout`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainables.ops.cpu.elementwise import record_copy
from trainables.ops.cpu.hashing import hash_scalar
from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import Matrix, get_pointer, load_integer
from trainables.ops.cpu.program import FIRST_TOKEN, Operand, Program, View
from trainables.ops.cpu.tiling import Backward, Parameter, TiledOperation, apply_tiled
from trainables.ops.operations import Dropout
from trainables.ops.reference import GOLDEN_RATIO


class MaskConfig(NamedTuple):
    """A `Dropout` without its keys, which are the last parameter of the operation."""

    salt: int
    rate: float


def get_mask_config(dropout: Dropout | None) -> MaskConfig | None:
    return dropout and MaskConfig(dropout.salt, dropout.rate)


def get_keys(dropout: Dropout | None) -> list[Tensor]:
    return [dropout.keys[:, None]] if dropout else []


@Routine
def _draw_mask(
    out: Matrix,
    key: Matrix,
    salt: int,
    threshold: int,
    scale: float,
    first_token: int,
    token_step: int,
    start: int,
    row_step: int,
    column_step: int,
    row_count: int,
    column_count: int,
) -> None:
    stream = hash_scalar(load_integer(key.address, 0) ^ salt)
    for row in range(row_count):
        entries = get_pointer(out, row, 0)
        counter = stream + (first_token * token_step + start + row * row_step + 1) * GOLDEN_RATIO
        for column in range(column_count):
            is_kept = np.int32(hash_scalar(counter) >> 40 | 1) >= np.int32(threshold)
            entries[column] = np.float32(scale) if is_kept else np.float32(0)
            counter += column_step * GOLDEN_RATIO


def record_mask(
    program: Program,
    out: View,
    key: View,
    config: MaskConfig,
    index_steps: tuple[int, int, int, int],
    column_count: int,
) -> View:
    """Fill `out` with 0 or 1 / (1 - rate), and return it.

    With `index_steps` = (a, b, c, d), entry (row, column) uses the draw whose index is
    a * (the tile's first token) + b + c * row + d * column.
    """
    threshold = math.ceil(float(np.float32(config.rate)) * 2**24) - 2**23
    draws = key, config.salt, threshold, 1 / (1 - config.rate), Operand(FIRST_TOKEN)
    program.call(_draw_mask, out, *draws, *index_steps, out.row_count, column_count)
    return out


def record_token_mask(
    program: Program,
    x: View,
    parameters: Sequence[Parameter],
    config: MaskConfig,
    total_token_count: int,
) -> View:
    """Return the saved mask of activations `x`."""
    mask, steps = program.allocate(x.row_count, is_saved=True), (1, 0, total_token_count, 1)
    return record_mask(program, mask, parameters[-1].values, config, steps, program.column_count)


def _record_dropout(program: Program, x: View, *arguments: Any) -> tuple[View, Backward]:
    mask = record_token_mask(program, x, *arguments)
    return record_copy(program, x, x, mask), lambda d_out: record_copy(program, d_out, d_out, mask)


def apply_dropout(x: Tensor, dropout: Dropout) -> Tensor:
    options = get_mask_config(dropout), x.shape[2]
    operation = TiledOperation(_record_dropout, options, saves_input=False)
    return apply_tiled(operation, x, *get_keys(dropout))
