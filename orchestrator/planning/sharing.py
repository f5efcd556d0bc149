"""Groups GPU packs that are too small to fill a GPU, so that one trial runs them at the same time.

Processes on a GPU only take turns, but the CUDA streams of one process overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_PACKS_PER_TRIAL = 8
"""CUDA has this many hardware queues by default. Further streams would wait for each other."""
_MIN_SECONDS = 3.0
"""Joining a shared trial costs a checkpoint, the start of a process and a second capture."""
_MIN_IDLE_FRACTION = 0.2


class PackLoad(NamedTuple):
    """What a pack needs of a GPU."""

    seconds: float
    idle_seconds: float
    """The part of `seconds` in which other streams could use the GPU."""
    byte_count: int


@dataclass(frozen=True, eq=False)
class SharedTrial:
    """Identifies the packs that run together."""

    seconds: float
    gpu_fraction: float


def combine_loads(loads: Sequence[PackLoad]) -> PackLoad:
    """Return the load of packs that run at the same time."""
    busy_seconds = sum(load.seconds - load.idle_seconds for load in loads)
    seconds = max(busy_seconds, *(load.seconds for load in loads))
    return PackLoad(seconds, seconds - busy_seconds, sum(load.byte_count for load in loads))


def group_packs(loads: Sequence[PackLoad], max_seconds: float, max_bytes: float) -> list[list[int]]:
    """Return the indices of each group of two or more packs. Packs of similar length are grouped.

    `max_seconds` is the work for each GPU: a longer group would leave another GPU idle.
    """
    groups: list[list[int]] = [[]]
    for index, load in sorted(enumerate(loads), key=lambda entry: -entry[1].seconds):
        if load.seconds < _MIN_SECONDS or load.idle_seconds < _MIN_IDLE_FRACTION * load.seconds:
            continue
        total = combine_loads([load, *(loads[member] for member in groups[-1])])
        is_full = len(groups[-1]) == MAX_PACKS_PER_TRIAL
        if is_full or total.seconds > max_seconds or total.byte_count > max_bytes:
            groups.append([])
        groups[-1].append(index)
    return [group for group in groups if len(group) > 1]
