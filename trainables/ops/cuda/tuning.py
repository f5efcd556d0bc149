"""Chooses the fastest correct kernel at the first use of a shape, and caches the choice."""

import contextvars
import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import triton
from filelock import FileLock
from torch import Tensor

from trainables.ops.backend import REFERENCE, Backend, Operation
from trainables.ops.cuda.candidates import CHAINED, Candidates, list_candidates
from trainables.ops.cuda.rejections import (
    get_cache_directory,
    get_cache_path,
    record_fault,
    try_kernel,
)
from trainables.ops.cuda.tiles import compile_only
from trainables.ops.cuda.verification import Probe
from trainables.ops.errors import raise_if_fatal
from trainables.ops.graphs import measure_gpu_seconds
from trainables.ops.operations import Dropout
from trainables.ops.parameters import ALIGNMENT
from trainables.ops.precision import get_precision

FALLBACK = "fallback"
_IS_TIMED = not triton.knobs.runtime.interpret

log = logging.getLogger(__name__)


class _Choice(NamedTuple):
    kernel: Operation | None
    faults: list[str]
    """Of the candidates that were rejected, and of their parts."""


_choices: dict[str, _Choice] = {}


def _describe(value: Any) -> Any:
    """Return what determines the compiled code and its speed."""
    if isinstance(value, Tensor):
        return *value.shape[1:], str(value.dtype), value.stride(0) % ALIGNMENT == 0
    if isinstance(value, Dropout):
        return "dropout"
    return list(map(_describe, value)) if isinstance(value, tuple) else value


def _compile_candidates(probe: Probe, candidates: Candidates) -> None:
    """Compile in threads, and launch nothing. A chain's parts are compiled when they are tuned."""
    context = contextvars.copy_context()

    def compile_kernels(kernel: Operation) -> None:
        try:
            with compile_only():
                probe.evaluate(kernel)
                probe.make_step(kernel)()
        except Exception as error:
            raise_if_fatal(error)
            log.debug("A kernel does not compile, which its verification reports.", exc_info=True)

    kernels = [kernel for label, kernel in candidates.items() if label != CHAINED]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: context.copy().run(compile_kernels, kernel), kernels))


def _measure_candidates(probe: Probe, candidates: Candidates, backend: Backend) -> dict[str, float]:
    """Return seconds for each label. The reference competes, except with a chain of tuned parts."""
    if not (backend.is_forced or CHAINED in candidates):
        candidates = candidates | {FALLBACK: probe.fallback}
    if len(candidates) == 1:
        return {}
    seconds, name = {}, probe.fallback.__name__
    with FileLock(get_cache_directory(probe.device) / "timing.lock"):
        for label, kernel in candidates.items():
            active = replace(backend, name=REFERENCE) if label == FALLBACK else backend
            with active.activate(), record_fault(name, label, probe.device):
                seconds[label] = measure_gpu_seconds(probe.make_step(kernel))
    return seconds


def _choose_candidate(
    fallback: Operation,
    arguments: tuple[Any, ...],
    candidates: Candidates,
    key: str,
    backend: Backend,
) -> _Choice:
    """The lock makes processes that share a cache agree on one choice."""
    name, device = fallback.__name__, arguments[0].device
    path = get_cache_path(device, name, key, ".json")
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            record = json.loads(path.read_text())
            return _Choice(candidates.get(record["choice"]), record["faults"])
        probe, valid = Probe(fallback, arguments), {}
        backend = replace(backend, used_names=set(), faults=set())
        with backend.activate():
            if device.type == "cuda":
                _compile_candidates(probe, candidates)
            for label, kernel in candidates.items():  # In turn, so that a fault has one cause.
                verify = functools.partial(probe.verify, kernel)
                if try_kernel(name, label, device, verify, backend.faults):
                    valid[label] = kernel
        faults = sorted(backend.faults)
        if not valid:  # Not cached, since the cause may be a missing compiler.
            return _Choice(None, faults)
        seconds = _measure_candidates(probe, valid, backend) if _IS_TIMED else {}
        label = min(seconds, key=seconds.__getitem__, default=next(iter(valid)))
        record = {"key": key, "choice": label, "seconds": seconds, "faults": faults}
        path.write_text(json.dumps(record, indent=1))
        return _Choice(candidates.get(label), faults)


def select_kernel(
    fallback: Operation, arguments: tuple[Any, ...], backend: Backend
) -> Operation | None:
    """Return the kernel for these arguments, or None if the fallback is better."""
    x, name = arguments[0], fallback.__name__
    size_class = (len(x).bit_length() + 1) // 2  # Packs between two powers of 4 share a choice.
    settings = name, x.device.type, get_precision(), backend.is_forced, size_class
    key = repr((*settings, *x.shape[1:], x.dtype, _describe(arguments[1:])))
    if key not in _choices:
        _choices[key] = (
            _choose_candidate(fallback, arguments, candidates, key, backend)
            if (candidates := list_candidates(name, arguments))
            else _Choice(None, [])
        )
    backend.faults.update(_choices[key].faults)
    return _choices[key].kernel
