"""Records the routine calls that process one tile of one run, and executes them over a pack.

A tile is a few hundred tokens, whose activations stay in cache from one call to the next. Python
resolves all options while it records, so the routines are few, small and independent of shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from trainables.ops.cpu.jit import Routine, call_routine, kernel
from trainables.ops.cpu.memory import CACHE_LINE, STRIP, load_integer
from trainables.ops.parameters import round_up

_MAX_WORDS = 64
"""The limit on a call's argument words, and on a launch's slots."""


class Operand(NamedTuple):
    """The integer `offset`, plus the value that `slot` has for the current run and tile."""

    slot: int
    offset: int = 0


CONSTANT, TILE_INDEX, FIRST_TOKEN, SCRATCH, SAVED, INPUT, OUTPUT, FIRST_TENSOR = range(8)
"""The slots. `SCRATCH` and those after it hold addresses."""


class View(NamedTuple):
    """A matrix of floats. A routine receives it as a `Matrix`."""

    slot: int
    offset: int
    """In bytes."""
    stride: int
    row_count: int

    def at(self, row: int, column: int = 0, row_count: int | None = None) -> "View":
        """Return `self[row : row + row_count, column:]`."""
        offset, remaining = self.offset + 4 * (row * self.stride + column), self.row_count - row
        row_count = remaining if row_count is None else min(row_count, remaining)
        return View(self.slot, offset, self.stride, row_count)

    def split(self, count: int) -> list["View"]:
        """Return `count` equal groups of rows."""
        height = self.row_count // count
        return [self.at(i * height, 0, height) for i in range(count)]


def _encode_argument(value: View | Operand | float | None) -> list[tuple[int, int]]:
    if value is None or isinstance(value, View):
        return [value[:2], (CONSTANT, value.stride)] if value else [(CONSTANT, 0)] * 2
    if isinstance(value, float):
        return [(CONSTANT, int(np.float64(value).view(np.int64)))]
    return [value if isinstance(value, Operand) else (CONSTANT, int(value))]


class Program:
    """The calls of a forward pass and of its backward pass, for a tile of `token_count` tokens.

    Routines process whole strips, so a tile has padding columns. They must be finite in an
    activation and zero in a gradient.
    """

    def __init__(self, token_count: int, has_backward: bool) -> None:
        self.token_count, self.column_count = token_count, round_up(token_count, STRIP)
        self.has_backward = has_backward
        self.sizes = {SCRATCH: 0, SAVED: 0}
        """The floats allocated in each slot."""
        self.max_scratch_size = 0
        self._words: list[tuple[int, int]] = []
        self._constants: list[np.ndarray] = []

    def call(self, routine: Routine, *arguments: View | Operand | float | None) -> None:
        words = [word for argument in arguments for word in _encode_argument(argument)]
        self._words += [(len(words), routine.compiled.address), *words]

    def allocate(self, row_count: int, column_count: int = 0, is_saved: bool = False) -> View:
        """Return an uninitialised matrix, by default as wide as the tile and with a spare strip.

        A saved matrix keeps its values until the backward pass.
        """
        # An odd number of cache lines spreads a column over all cache sets.
        stride = round_up(column_count or self.column_count + STRIP, CACHE_LINE) | CACHE_LINE
        slot = SAVED if is_saved and self.has_backward else SCRATCH
        view = View(slot, 4 * self.sizes[slot], stride, row_count)
        self.sizes[slot] += round_up(row_count, 4) * stride  # Routines read four rows at once.
        self.max_scratch_size = max(self.max_scratch_size, self.sizes[SCRATCH])
        return view

    def add_constant(self, values: np.ndarray) -> View:
        self._constants.append(array := np.ascontiguousarray(values, np.float32))
        return View(CONSTANT, array.ctypes.data, array.shape[1], len(array))

    def repeat_scalar(self, value: float, row_count: int) -> View:
        return self.add_constant(np.full((1, self.column_count), value))._replace(
            stride=0, row_count=row_count
        )

    def finish_pass(self) -> np.ndarray:
        """Return the code of the calls since the previous pass, and release their scratch.

        A call is a pair (word count, routine address), and then a (slot, offset) for each word.
        """
        code = np.array([*self._words, (0, 0)], np.int64)
        self._words, self.sizes[SCRATCH] = [], 0
        return code


class Slot(NamedTuple):
    """The value `start + run * run_step + tile * tile_step`."""

    start: int
    run_step: int = 0
    tile_step: int = 0


@kernel
def _execute_jobs(jobs: Any, run_count: int) -> None:
    values, arguments = np.empty(_MAX_WORDS, np.int64), np.empty(_MAX_WORDS, np.int64)
    for run in range(run_count):
        for job in range(len(jobs)):
            code, last_code, tile_count, slots, slot_count = jobs[job]
            for tile in range(tile_count):
                for slot in range(slot_count):
                    values[slot] = load_integer(slots, 3 * slot)
                    values[slot] += run * load_integer(slots, 3 * slot + 1)
                    values[slot] += tile * load_integer(slots, 3 * slot + 2)
                call = last_code if tile == tile_count - 1 else code
                while load_integer(call, 0):
                    word_count = load_integer(call, 0)
                    for i in range(word_count):
                        value = load_integer(values.ctypes.data, load_integer(call, 2 * i + 2))
                        arguments[i] = value + load_integer(call, 2 * i + 3)
                    call_routine(load_integer(call, 1), arguments.ctypes.data)
                    call += 16 * (word_count + 1)


@dataclass(frozen=True)
class Launch:
    """Passes over tiles, which a call executes for one run after another."""

    jobs: np.ndarray
    run_count: int
    references: tuple[object, ...]
    """Keeps the memory that `jobs` refers to."""

    @classmethod
    def create(
        cls,
        codes: tuple[np.ndarray, np.ndarray],
        slots: Sequence[Slot],
        shape: tuple[int, int],
        references: object,
    ) -> Self:
        """`codes` is for each tile but the last, and for the last. `shape` is (runs, tiles)."""
        assert len(slots) <= _MAX_WORDS
        table = np.array(slots, np.int64)
        job = *(code.ctypes.data for code in codes), shape[1], table.ctypes.data, len(slots)
        return cls(np.array([job], np.int64), shape[0], (codes, table, references))

    def __call__(self) -> None:
        _execute_jobs(self.jobs, self.run_count)

    def merge(self, later: object) -> "Launch | None":
        """Return one launch for both, which is valid because runs are independent."""
        if not isinstance(later, Launch) or later.run_count != self.run_count:
            return None
        jobs = np.concatenate([self.jobs, later.jobs])
        return Launch(jobs, self.run_count, self.references + later.references)
