"""Runs a kernel on several threads. Each processes a span of tokens with the GIL released."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import torch

from trainables.ops.trace import launch

_MIN_WORK_FOR_THREAD = 2**23
"""In multiply-adds: several times the cost of dispatching to a thread."""

# Torch's own OpenMP threads spin between its operations, so a second pool would gain nothing.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def count_threads(work: int) -> int:
    """Return the number of threads for `work` multiply-adds."""
    thread_count = torch.get_num_threads() if _gomp_parallel else 1
    return max(1, min(thread_count, work // _MIN_WORK_FOR_THREAD))


def _run_in_parallel(calls: Sequence[Callable[[], None]]) -> None:
    pending, errors = iter(calls), []

    def run_pending(_: None) -> None:
        try:
            for call in pending:
                call()
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    assert _gomp_parallel
    _gomp_parallel(_Callback(run_pending), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def launch_spans(calls: Sequence[Callable[[], None]]) -> None:
    """Run `calls` in parallel."""
    launch(calls[0] if len(calls) == 1 else partial(_run_in_parallel, calls))
