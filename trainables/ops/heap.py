"""Configures glibc's malloc to retain freed memory.

By default it returns a step's activations to the OS, and the page faults of the next step take
a fifth of its time.
"""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4
_RETAINING_OPTIONS = {
    _TRIM_THRESHOLD: 2**30,
    _TOP_PAD: 2**26,  # The size of a thread's heap, which is then never unmapped.
    _MMAP_MAX: 0,  # Above 32 MiB, each allocation would otherwise be mapped anew.
}
_DEFAULT_OPTIONS = {
    _TRIM_THRESHOLD: 2**26,
    _TOP_PAD: 2**17,
    _MMAP_THRESHOLD: 2**25,
    _MMAP_MAX: 2**16,
}
"""`mallopt` ends glibc's adjustment of the two thresholds, so they get its limits."""

_is_retaining = False


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def retain_freed_memory() -> None:
    global _is_retaining
    if glibc := _load_glibc():
        _is_retaining = True
        for option, value in _RETAINING_OPTIONS.items():
            glibc.mallopt(option, value)


def release_freed_memory() -> None:
    """Undo `retain_freed_memory`, and return the retained memory to the OS."""
    global _is_retaining
    if _is_retaining and (glibc := _load_glibc()):
        _is_retaining = False
        for option, value in _DEFAULT_OPTIONS.items():
            glibc.mallopt(option, value)
        glibc.malloc_trim(0)
