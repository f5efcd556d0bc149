"""Tunes Python's garbage collector for the duration of a command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Imports and a grid's cells allocate millions of objects, and nearly all stay alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Move the new objects to the oldest generation, unscanned.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
