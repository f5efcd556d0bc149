"""Decides which pack to pause, so that all cores finish together. It has no state and does no I/O.

Each list has the remaining seconds of packs that use one core each.
"""

from collections.abc import Sequence

MIN_SECONDS_FOR_PAUSE = 6.0
"""A pause costs a checkpoint and the start of a trial, so a pack with less time left continues."""


def find_critical_pack(
    waiting: Sequence[float], running: Sequence[float], core_count: int
) -> int | None:
    """Return the index of the waiting pack that would finish last even if it started now."""
    longest = max(waiting, default=0.0)
    is_critical = longest * core_count > sum(waiting) + sum(running)
    return waiting.index(longest) if is_critical else None


def select_pack_to_pause(
    waiting: Sequence[float], running: Sequence[float], can_split: Sequence[bool], core_count: int
) -> int | None:
    """Return the index of a running pack to split over idle cores, or to swap for a critical one.

    By swapping, three equal runs on two cores take 1.5 times as long as one, instead of twice.
    """
    indices = [i for i, seconds in enumerate(running) if seconds > MIN_SECONDS_FOR_PAUSE]
    if not waiting and len(running) < core_count:
        return max((i for i in indices if can_split[i]), key=running.__getitem__, default=None)
    # If another pack ends soon, the critical one takes its core.
    if len(indices) < core_count or find_critical_pack(waiting, running, core_count) is None:
        return None
    return min(indices, key=running.__getitem__)
