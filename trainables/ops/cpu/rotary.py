"""Rotary positions on a tile. The backward pass is the inverse rotation."""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trainables.ops.cpu.attention import list_heads
from trainables.ops.cpu.elementwise import record_copy
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.tiling import Backward, Parameter, TiledOperation, apply_tiled
from trainables.ops.reference import compute_rotations


def record_rotation(
    program: Program, qkv: View, _: Sequence[Parameter], heads: int, length: int
) -> tuple[View, Backward]:
    """Rotate the queries and keys of `qkv` in place."""
    width = next(list_heads(program, qkv, heads, length)).width
    if width % 2:
        raise ValueError(f"rotary positions need an even head width, not {width}")
    positions = np.arange(program.column_count) % length
    cos, sin = (table.numpy()[:, positions] for table in compute_rotations(width, length, "cpu"))
    cosines, sines, negative_sines = map(program.add_constant, (cos, sin, -sin))

    def record_turn(tile: View, sines: View, negative_sines: View) -> View:
        terms = program.allocate(width).split(2)
        for head in tile.split(3 * heads)[: 2 * heads]:
            first, second = head.split(2)
            record_copy(program, terms[0], second, negative_sines)
            record_copy(program, terms[1], first, sines)
            record_copy(program, first, first, cosines, terms[0])
            record_copy(program, second, second, cosines, terms[1])
        return tile

    backward = functools.partial(record_turn, sines=negative_sines, negative_sines=sines)
    return record_turn(qkv, sines, negative_sines), backward


def rotate(qkv: Tensor, heads: int, length: int) -> Tensor:
    operation = TiledOperation(record_rotation, (heads, length), length, saves_input=False)
    return apply_tiled(operation, qkv)
