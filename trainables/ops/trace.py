"""Traces the operations of a CPU step, and replays them on the same buffers without autograd."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_traced_calls: ContextVar[list[Callable[[], Any]] | None] = ContextVar("calls", default=None)
_aten = torch.ops.aten
_ALLOCATION_OPS = (_aten.empty, _aten.new_empty, _aten.empty_like, _aten._unsafe_view)
_OPS_WITH_OUT = {
    *(_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Scalar),
    *(_aten.pow.Tensor_Scalar, _aten.mean.dim, _aten.sum.dim_IntList, _aten.cat.default),
}
"""Frequent operations, whose functions in `torch` can write to `out` without a copy."""


def launch(kernel: Any, *arguments: Any) -> None:
    """Call `kernel` and add it to the active trace. Torch's dispatcher does not see kernels.

    If the previous kernel has a method `merge`, it may return one call that replaces both.
    """
    kernel(*arguments)
    if (calls := _traced_calls.get()) is not None:
        call = partial(kernel, *arguments) if arguments else kernel
        if calls and hasattr(calls[-1], "merge") and (merged := calls[-1].merge(call)):
            calls[-1] = merged
        else:
            calls.append(call)


def launch_opaque(function: Callable[..., object], *arguments: Any) -> None:
    """Like `launch`, for code that may use both torch and other libraries. A replay calls it."""
    with nullcontext() if _traced_calls.get() is None else _disable_current_modes():
        launch(function, *arguments)


class _TraceMode(TorchDispatchMode):
    def __init__(self, calls: list[Callable[[], Any]]) -> None:
        super().__init__()
        self.calls = calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes a second.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(op, *args, **kwargs or {})
        result = run()
        if op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self.calls.append(run)
        elif not op.is_view and op.overloadpacket not in _ALLOCATION_OPS:
            self.calls.append(_bind_output(result, run))
        return result


def _bind_output(result: Any, run: partial) -> Callable[[], Any]:
    """Return a function that repeats `run` and writes its output to `result`."""
    if isinstance(result, Tensor):
        if run.func is _aten.clone.default:
            return partial(result.copy_, run.args[0])
        if run.func in _OPS_WITH_OUT:
            function = getattr(torch, run.func.overloadpacket.__name__)
            return partial(function, *run.args, **run.keywords, out=result)
        return lambda: result.copy_(run())
    if isinstance(result, tuple | list):
        return lambda: [
            old.copy_(new) for old, new in zip(result, run(), strict=True) if old is not None
        ]
    raise RuntimeError(f"{run.func} returns a Python value, which a trace cannot replay")


def trace_step(step: Callable[[], None]) -> Callable[[], None]:
    calls: list[Callable[[], Any]] = []
    token = _traced_calls.set(calls)
    try:
        with _TraceMode(calls):
            step()
    finally:
        _traced_calls.reset(token)

    def replay() -> None:
        with torch.no_grad():
            for call in calls:
                call()

    return replay
