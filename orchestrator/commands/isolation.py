"""Makes a call of the Python API independent of the caller's process, and leaves it as it was."""

import builtins
import logging
import os
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


def _restore_variables(original: Mapping[str, str]) -> None:
    for name in os.environ.keys() - original.keys():
        del os.environ[name]
    os.environ.update(original)


def _release_freed_memory() -> None:
    if heap := sys.modules.get("trainables.ops.heap"):  # Importing it would import torch.
        heap.release_freed_memory()


class _ProcessState:
    """A context that restores what Ray and other libraries change, when the last thread exits."""

    def __init__(self) -> None:
        self._lock, self._entry_count, self._stack = threading.Lock(), 0, ExitStack()

    def _save(self) -> None:
        on_exit = self._stack.callback
        on_exit(_restore_variables, dict(os.environ))
        on_exit(sys.path.__setitem__, slice(None), list(sys.path))
        on_exit(setattr, sys, "excepthook", sys.excepthook)
        on_exit(setattr, builtins, "print", builtins.print)  # Ray's progress bars replace it.
        on_exit(random.setstate, random.getstate())
        on_exit(logging.setLogRecordFactory, logging.getLogRecordFactory())
        for logger in map(logging.getLogger, filter(sys.modules.__contains__, ("ray", "optuna"))):
            on_exit(logger.setLevel, logger.level)
        on_exit(_release_freed_memory)

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._save()
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._stack.close()


_process_state = _ProcessState()


@contextmanager
def isolate_from_caller() -> Iterator[None]:
    """Use torch's default state, and on exit restore the caller's and that of the process."""
    with _process_state, ExitStack() as stack:
        if "torch" in sys.modules:  # Otherwise it has its defaults, and is slow to import.
            from trainables.ops.torch_state import isolate_torch_state

            stack.enter_context(isolate_torch_state())
        yield
