"""Triton kernels for CUDA. Each is compared with the reference before its first use.

They use no atomics, so a run gives the same bits every time.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainables.ops import reference
from trainables.ops.backend import Backend, Operation
from trainables.ops.caches import ensure_writable_caches
from trainables.ops.cuda.adam import adam_step, sum_gradients
from trainables.ops.cuda.hashing import draw_signed_uniform, hash_splitmix64
from trainables.ops.cuda.rejections import try_kernel
from trainables.ops.cuda.tuning import select_kernel
from trainables.ops.cuda.verification import SELF_TESTS

_SHAPE_INDEPENDENT_KERNELS: dict[str, Operation] = {
    "adam_step": adam_step,
    "sum_gradients": sum_gradients,
    "hash_splitmix64": hash_splitmix64,
    "draw_signed_uniform": draw_signed_uniform,
}
_MAX_ELEMENTS = 2**30
"""Of one run's parameter or activations. Offsets within a run are 32-bit."""


@functools.cache
def _run_self_test(name: str, device: torch.device) -> tuple[bool, set[str]]:
    kernels, faults = (_SHAPE_INDEPENDENT_KERNELS[name], getattr(reference, name)), set[str]()
    verify = functools.partial(SELF_TESTS[name], *kernels, device)
    return try_kernel(name, "every shape", device, verify, faults), faults


def _passes_self_test(name: str, device: torch.device, backend: Backend) -> bool:
    has_passed, faults = _run_self_test(name, device)
    backend.faults.update(faults)
    return has_passed


def _is_supported(tensor: Tensor, x: Tensor) -> bool:
    """A kernel does not broadcast over runs, as the reference can."""
    is_supported_type = tensor.dtype in (torch.float32, torch.bfloat16, torch.int64)
    if not is_supported_type or len(tensor) != len(x):
        return False
    output_size = tensor.shape[1] * x.shape[-1] if tensor.dim() == 3 else 0  # If it is a weight.
    return 0 < tensor[0].numel() <= _MAX_ELEMENTS and output_size <= _MAX_ELEMENTS


def find_kernel(
    backend: Backend, fallback: Operation, arguments: tuple[Any, ...]
) -> Operation | None:
    """Return the operation's kernel. Outside training, only the random draws have one."""
    name, x = fallback.__name__, arguments[0]
    if not _passes_self_test("hash_splitmix64", x.device, backend):  # Triton does not work here.
        return None
    if name in _SHAPE_INDEPENDENT_KERNELS:
        has_passed = _passes_self_test(name, x.device, backend)
        return _SHAPE_INDEPENDENT_KERNELS[name] if has_passed else None
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    if backend.is_training and all(_is_supported(tensor, x) for tensor in tensors):
        return select_kernel(fallback, arguments, backend)
    return None


ensure_writable_caches()
