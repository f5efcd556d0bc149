"""The precision of matrix products. Only a model's, in training, may be lower than fp32."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MATMUL_OPS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm")}
_ROUNDING = {"tf32", "bf16"}
_precision = ContextVar("precision", default="fp32")

get_precision = _precision.get
"""Return the precision of the forward pass in progress."""


def to_tf32(x: Tensor) -> Tensor:
    """Round each fp32 element to the nearest value with a 10-bit mantissa."""
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class _Tf32Emulation(TorchDispatchMode):
    """Rounds matmul operands to tf32. It is no faster, but gives a CPU the precision of a GPU."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _MATMUL_OPS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *map(to_tf32, args[-2:]))
        return op(*args, **kwargs or {})


class _PrecisionFlags:
    """Torch's process-wide flags that allow fp32 products on one type of device to be rounded."""

    def __init__(self, *backends: Any) -> None:
        self._backends, self._lock = backends, threading.Lock()
        self._active: list[list[str]] = []
        self._original: list[str] = []

    def _read(self) -> list[str]:
        return [backend.fp32_precision for backend in self._backends]

    def _write(self, values: list[str]) -> None:
        for backend, value in zip(self._backends, values, strict=True):
            backend.fp32_precision = value

    def _is_lowered(self) -> bool:
        is_fp32 = bool(self._active) and self._active[-1][0] == "ieee"
        return is_fp32 and not _ROUNDING.isdisjoint(self._read())

    @contextmanager
    def override(self, value: str, is_checked: bool = True) -> Iterator[None]:
        """Set every flag. The last context to exit, in any thread, restores the originals.

        Raises:
            ValueError: If `is_checked`, and other code lowered a flag that was set to fp32.
        """
        values = [value] * len(self._backends)
        with self._lock:
            is_lowered = self._is_lowered()
            self._original = self._original if self._active else self._read()
            self._active.append(values)
            self._write(values)
        try:
            yield
        finally:
            with self._lock:
                is_lowered |= is_checked and self._is_lowered()
                self._active = [entry for entry in self._active if entry is not values]
                self._write(self._active[-1] if self._active else self._original)
        if is_lowered:
            raise ValueError(
                "a plug-in lowered torch's matmul precision during an fp32 computation; remove "
                "that call, and set `precision: tf32` or `bf16` in the grid"
            )


_backends: Any = torch.backends
_FLAGS = {
    "cuda": _PrecisionFlags(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": _PrecisionFlags(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}


def use_fp32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which fp32 products are not rounded, whatever torch's flags were."""
    return _FLAGS.get(device.type, _FLAGS["cpu"]).override("ieee")


@contextmanager
def restore_precision() -> Iterator[None]:
    """Undo any change of the flags by set-up code, such as a module's constructor."""
    with _FLAGS["cpu"].override("ieee", False), _FLAGS["cuda"].override("ieee", False):
        yield


@contextmanager
def _use_cuda_precision(value: str) -> Iterator[None]:
    """cuDNN's convolutions must also give the same bits each time, for an exact resume."""
    was_deterministic, _backends.cudnn.deterministic = _backends.cudnn.deterministic, True
    try:
        with _FLAGS["cuda"].override(value):
            yield
    finally:
        _backends.cudnn.deterministic = was_deterministic


def use_backward_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context for a backward pass. With bf16, autograd reuses the forward dtypes."""
    if device.type == "cuda":
        return _use_cuda_precision("tf32" if precision == "tf32" else "ieee")
    return _Tf32Emulation() if precision == "tf32" else use_fp32(device)


@contextmanager
def use_forward_precision(precision: str, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_precision.reset, _precision.set(precision))
        stack.enter_context(use_backward_precision(precision, device))
        if precision == "bf16":  # No cache: a captured step must cast the weights on every replay.
            stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
        yield
