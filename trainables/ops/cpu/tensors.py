"""Passes tensors to routines. Each has a leading run axis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.program import FIRST_TENSOR, Launch, Program, Slot, View
from trainables.ops.trace import launch


def get_slot(tensor: Tensor, offset: int = 0, tile_step: int = 0) -> Slot:
    size = tensor.element_size()
    return Slot(tensor.data_ptr() + size * offset, size * tensor.stride(0), size * tile_step)


def _has_contiguous_runs(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    expected = 1
    for size, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def make_contiguous(tensor: Tensor) -> Tensor:
    """Return a tensor in which each run is contiguous."""
    return tensor if _has_contiguous_runs(tensor) else tensor.contiguous()


def require_runs(tensors: Sequence[Tensor]) -> None:
    """Raise unless all are on the CPU with the same runs, of float32 or of one int64 each."""
    run_count = len(tensors[0])
    for tensor in tensors:
        is_key = tensor.dtype == torch.int64 and tensor.shape[1:] == (1,)
        is_valid_type = is_key or tensor.dtype == torch.float32
        if len(tensor) != run_count or not tensor.is_cpu or not is_valid_type:
            found = f"a tensor has shape {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
            raise ValueError(f"{found}; expected {run_count} runs of torch.float32 on the CPU")


def launch_per_run(routine: Routine, *arguments: Tensor | float | None) -> None:
    """Call `routine` once for each run, whose entries of a tensor it receives as a `Matrix`.

    A replay merges the call with the tiled operations around it, and so skips Python.
    """
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    require_runs(tensors)
    assert all(map(_has_contiguous_runs, tensors))
    views = (View(slot, 0, t.shape[-1], 1) for slot, t in enumerate(tensors, FIRST_TENSOR))
    program = Program(0, has_backward=False)
    program.call(routine, *(next(views) if isinstance(a, Tensor) else a for a in arguments))
    code, slots = program.finish_pass(), [*[Slot(0)] * FIRST_TENSOR, *map(get_slot, tensors)]
    launch(Launch.create((code, code), slots, (len(tensors[0]), 1), tensors))
