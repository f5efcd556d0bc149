"""The device and the thread count for kernel tests."""

from contextlib import contextmanager
from unittest import mock

import torch

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def force_kernel_threads(thread_count):
    """Split each CPU kernel across up to `thread_count` threads, regardless of its work size."""
    torch.set_num_threads(thread_count)
    try:
        with mock.patch("trainables.ops.cpu.threads._MIN_WORK_FOR_THREAD", 1):
            yield
    finally:
        torch.set_num_threads(1)
