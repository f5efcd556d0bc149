"""Chooses the fastest correct kernel at the first use of a shape, and caches the choice."""

import contextvars
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton
from filelock import FileLock
from torch import Tensor

from trainables.ops.backend import REFERENCE, TRITON, Backend, Operation
from trainables.ops.cuda.candidates import CANDIDATES, Candidates
from trainables.ops.cuda.verification import Probe
from trainables.ops.graphs import measure_gpu_seconds
from trainables.ops.operations import Dropout
from trainables.ops.parameters import ALIGNMENT
from trainables.ops.precision import get_precision

FALLBACK = "fallback"
_IS_TIMED = not triton.knobs.runtime.interpret
_MAX_WIDTH_ALWAYS_FUSED = 32
"""Up to this width a fused block competes with the reference alone, which saves compilations."""

_kernels: dict[str, Operation | None] = {}
rejections: dict[tuple[str, str], type[Exception]] = {}
"""By operation and label, why a kernel has failed in this process."""

log = logging.getLogger(__name__)


def try_kernel(name: str, label: str, verify: Callable[[], object]) -> bool:
    """Return whether the kernel compiles, fits and agrees. Log the first failure of each."""
    try:
        verify()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if (name, label) not in rejections:
            rejections[name, label] = type(error)
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            log.warning("The Triton kernel for %s (%s) is not used. %s", name, label, cause)
        return False
    return True


def _describe(value: Any) -> Any:
    """Return what determines the compiled code and its speed."""
    if isinstance(value, Tensor):
        return *value.shape[1:], str(value.dtype), value.stride(0) % ALIGNMENT == 0
    if isinstance(value, Dropout):
        return "dropout"
    return list(map(_describe, value)) if isinstance(value, tuple) else value


@functools.cache
def _get_cache_directory(device: torch.device) -> Path:
    """One for each GPU model, version of the libraries and version of the operations' source."""
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{model} {torch.__version__} {triton.__version__}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return Path(triton.knobs.cache.dir, "iclsweep", digest.hexdigest()[:20])


def _verify_candidates(probe: Probe, candidates: Candidates) -> Candidates:
    """Threads compile the candidates at the same time. The interpreter is not thread-safe."""
    name, context = probe.fallback.__name__, contextvars.copy_context()

    def is_valid(label: str) -> bool:
        verify = functools.partial(probe.verify, candidates[label])
        return context.copy().run(try_kernel, name, label, verify)

    with ThreadPoolExecutor(len(candidates) if probe.out_grad.is_cuda else 1) as threads:
        labels = itertools.compress(candidates, threads.map(is_valid, candidates))
        return {label: candidates[label] for label in labels}


def _measure_candidates(probe: Probe, candidates: Candidates, is_forced: bool) -> dict[str, float]:
    """Return seconds for each label, and for the fallback unless Triton is forced."""
    x, name = probe.arguments[0], probe.fallback.__name__
    is_unfused = name.endswith("_block") and x.shape[1] > _MAX_WIDTH_ALWAYS_FUSED
    if is_unfused or not is_forced:
        candidates = candidates | {FALLBACK: probe.fallback}
    steps = {label: probe.make_step(kernel) for label, kernel in candidates.items()}
    with Backend(TRITON if is_unfused else REFERENCE, x.device.type, True, is_forced).activate():
        for step in steps.values():
            step()  # An unfused block tunes its parts here.
        with FileLock(_get_cache_directory(x.device) / "timing.lock"):
            return {label: measure_gpu_seconds(step) for label, step in steps.items()}


def _choose_label(
    fallback: Operation,
    arguments: tuple[Any, ...],
    candidates: Candidates,
    key: str,
    is_forced: bool,
) -> str:
    """The lock makes processes that share a cache agree on one choice."""
    name = f"{fallback.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
    path = _get_cache_directory(arguments[0].device) / name
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return str(json.loads(path.read_text())["choice"])
        probe = Probe(fallback, arguments)
        valid = _verify_candidates(probe, candidates)
        if not valid:  # Not cached, since the cause may be a missing compiler.
            return FALLBACK
        seconds = _measure_candidates(probe, valid, is_forced) if _IS_TIMED else {}
        choice = min(seconds, key=seconds.__getitem__, default=next(iter(valid)))
        path.write_text(json.dumps({"key": key, "choice": choice, "seconds": seconds}, indent=1))
        return choice


def select_kernel(
    fallback: Operation, arguments: tuple[Any, ...], is_forced: bool
) -> Operation | None:
    """Return the kernel for these arguments, or None if the fallback is better."""
    x, name = arguments[0], fallback.__name__
    # Packs whose sizes are between the same two powers of 4 share a choice.
    settings = name, x.device.type, get_precision(), is_forced, (len(x).bit_length() + 1) // 2
    key = repr((*settings, *x.shape[1:], x.dtype, _describe(arguments[1:])))
    if key not in _kernels:
        candidates = CANDIDATES[name](*arguments) if name in CANDIDATES else {}
        label = _choose_label(fallback, arguments, candidates, key, is_forced) if candidates else ""
        _kernels[key] = candidates.get(label)
    return _kernels[key]
