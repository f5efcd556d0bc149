"""A context for process-wide state, which several threads can be inside at once."""

import threading
from collections.abc import Callable
from contextlib import ExitStack


class SharedContext:
    """Calls `set_up` on the first entry, and unwinds its stack on the last exit."""

    def __init__(self, set_up: Callable[[ExitStack], None]) -> None:
        self._set_up = set_up
        self._lock, self._entry_count, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._set_up(self._stack)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._stack.close()
