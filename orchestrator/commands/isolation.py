"""Makes a call of the Python API independent of the caller's process, and leaves it as it was."""

import builtins
import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from trainables.shared_context import SharedContext


def _restore_variables(original: Mapping[str, str]) -> None:
    for name in os.environ.keys() - original.keys():
        del os.environ[name]
    os.environ.update(original)


def _release_freed_memory() -> None:
    if heap := sys.modules.get("trainables.ops.heap"):  # Importing it would import torch.
        heap.release_freed_memory()


def _save_process_state(stack: ExitStack) -> None:
    """Make `stack` restore what Ray and other libraries change."""
    on_exit = stack.callback
    on_exit(_restore_variables, dict(os.environ))
    on_exit(sys.path.__setitem__, slice(None), list(sys.path))
    on_exit(setattr, sys, "excepthook", sys.excepthook)
    on_exit(setattr, builtins, "print", builtins.print)  # Ray's progress bars replace it.
    on_exit(random.setstate, random.getstate())
    on_exit(logging.setLogRecordFactory, logging.getLogRecordFactory())
    for logger in map(logging.getLogger, filter(sys.modules.__contains__, ("ray", "optuna"))):
        on_exit(logger.setLevel, logger.level)
    on_exit(_release_freed_memory)


_process_state = SharedContext(_save_process_state)


@contextmanager
def isolate_from_caller() -> Iterator[None]:
    """Use torch's default state, and on exit restore the caller's and that of the process."""
    with _process_state, ExitStack() as stack:
        if "torch" in sys.modules:  # Otherwise it has its defaults, and is slow to import.
            from trainables.ops.torch_state import isolate_torch_state

            stack.enter_context(isolate_torch_state())
        yield
