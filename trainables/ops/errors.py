"""Recognises the errors that a fallback to a slower path must not hide."""

import re

import torch

_ALLOCATION_FAILURE = re.compile(
    r"out of memory|DefaultCPUAllocator|std::bad_alloc|_ALLOC(ATION)?_FAILED|OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation"
)
"""Matches the `RuntimeError`s of the CUDA runtime and driver, cuBLAS, cuDNN, Triton and the CPU."""
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    r"|device-side assert"
)
"""After one of these, every CUDA call of the process fails."""


class KernelFaultError(Exception):
    """A candidate kernel has left the GPU unusable in this process. A new process skips it."""


def _list_causes(error: BaseException | None, depth: int = 8) -> list[BaseException]:
    """Return the chained errors: a failure during graph capture raises a second error."""
    if error is None or not depth:
        return []
    return [error, *_list_causes(error.__cause__ or error.__context__, depth - 1)]


def _matches(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(e, RuntimeError) and pattern.search(str(e)) for e in _list_causes(error))


def is_out_of_memory(error: BaseException) -> bool:
    has_type = any(isinstance(e, MemoryError | torch.OutOfMemoryError) for e in _list_causes(error))
    return has_type or _matches(error, _ALLOCATION_FAILURE)


def is_device_fault(error: BaseException) -> bool:
    return _matches(error, _DEVICE_FAULT)


def raise_if_fatal(error: Exception) -> None:
    """Raise `error` if the pack must be halved, or if the process cannot use its GPU any more."""
    if is_out_of_memory(error) or is_device_fault(error) or isinstance(error, KernelFaultError):
        raise error
