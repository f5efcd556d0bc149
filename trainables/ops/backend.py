"""The backend registry, and the dispatch of an operation to a kernel or to its fallback."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

BACKEND_VARIABLE = "ICLSWEEP_BACKEND"
REFERENCE, NUMBA, TRITON = "reference", "numba", "triton"

MAX_SAVED_WEIGHTS = 1024
"""The attention weights per token that a CPU kernel saves. It recomputes any more, so that memory
is linear in the length. The planner reads this without importing the kernels."""

_KERNEL_MODULES = {NUMBA: "trainables.ops.cpu", TRITON: "trainables.ops.cuda"}
"""Each has `find_kernel(backend, fallback, arguments)`, which returns None to use the fallback."""

type Operation = Callable[..., Any]


class BackendError(ValueError):
    """`ICLSWEEP_BACKEND` names a backend that does not exist or cannot run."""


@dataclass
class Backend:
    """A set of kernels for one type of device."""

    name: str
    device_type: str
    is_training: bool = False
    """Whether shapes repeat often enough to be worth tuning."""
    is_forced: bool = False
    """Whether a correct kernel is used even if the reference is faster."""
    used_names: set[str] = field(default_factory=set)
    """The backends whose operations have run: this one, and `reference` after a fallback."""
    faults: set[str] = field(default_factory=set)
    """Why candidate kernels for this backend's operations were rejected."""

    @property
    def label(self) -> str | None:
        """`used_names` as one value, such as `triton` or `reference+triton`."""
        return "+".join(sorted(self.used_names)) or None

    def find_kernel(self, fallback: Operation, arguments: tuple[Any, ...]) -> Operation | None:
        if self.name == REFERENCE:
            return None
        kernel: Operation | None = load_kernels(self.name).find_kernel(self, fallback, arguments)
        return kernel

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _active_backend.set(self)
        try:
            yield
        finally:
            _active_backend.reset(token)


_active_backend: ContextVar[Backend | None] = ContextVar("active_backend", default=None)


@functools.cache
def load_kernels(name: str) -> ModuleType:
    """Import a backend on first use: planning needs no kernel, and both compilers import slowly."""
    return importlib.import_module(_KERNEL_MODULES[name])


def get_override() -> str | None:
    """Return the backend that `ICLSWEEP_BACKEND` names, or None if it is unset or `auto`."""
    value = os.environ.get(BACKEND_VARIABLE, "")
    name = value.strip().lower() or "auto"
    if name not in ("auto", REFERENCE, *_KERNEL_MODULES):
        raise BackendError(
            f"{BACKEND_VARIABLE}={value} is not a backend; use auto, {REFERENCE}, "
            f"{NUMBA} or {TRITON}"
        )
    return None if name == "auto" else name


@functools.cache
def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _get_default_name(device_type: str) -> str:
    """A GPU host's own image may lack Numba, and only Linux has Triton."""
    name = {"cpu": NUMBA, "cuda": TRITON}.get(device_type, REFERENCE)
    return name if name != REFERENCE and _is_installed(name) else REFERENCE


def select_training_backend(device_type: str, override: str | None = None) -> Backend:
    """Return a new backend for one pack. Raise `BackendError` if the override cannot run."""
    default_name, override = _get_default_name(device_type), override or get_override()
    name = override or default_name
    is_interpreted = name == TRITON and os.environ.get("TRITON_INTERPRET") == "1"
    is_interpreted = is_interpreted and _is_installed(TRITON)
    if name not in (default_name, REFERENCE) and not is_interpreted:
        requirement = f"a {'CPU' if name == NUMBA else 'CUDA device'} and the {name} package"
        raise BackendError(
            f"{BACKEND_VARIABLE}={name} needs {requirement}, but the training device is "
            f"{device_type}; unset it, or use {default_name}"
        )
    return Backend(name, device_type, is_training=True, is_forced=override is not None)


def get_backend(device_type: str) -> Backend:
    active = _active_backend.get()
    if active is not None and active.device_type == device_type:
        return active
    name = REFERENCE if get_override() == REFERENCE else _get_default_name(device_type)
    return Backend(name, device_type)


def define_operation[**P, R](
    fallback: Callable[P, R], is_composite: bool = False
) -> Callable[P, R]:
    """Return `fallback` with dispatch on the device of its first positional argument.

    A composite fallback calls other operations, which then record their own backends.
    """

    @functools.wraps(fallback)
    def dispatch(*arguments: Any) -> Any:
        backend = get_backend(arguments[0].device.type)
        kernel = backend.find_kernel(fallback, arguments)
        if kernel is not None or not is_composite:
            backend.used_names.add(backend.name if kernel else REFERENCE)
        implementation: Operation = kernel or fallback
        return implementation(*arguments)

    return dispatch  # type: ignore[return-value]


define_composite_operation = functools.partial(define_operation, is_composite=True)
