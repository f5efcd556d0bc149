"""Compiles the Triton kernels for a GPU architecture without a GPU, and launches none.

Usage: offline_compiler.py ARCHITECTURE [PRECISION...]. It prints each kernel's shared memory.
"""

import json
import re
import sys
from contextlib import suppress

import torch
import triton
from triton.backends.compiler import GPUTarget

from trainables.cell import Cell
from trainables.ops import cuda, reference
from trainables.ops.backend import Backend
from trainables.ops.cuda.candidates import CANDIDATES
from trainables.ops.cuda.verification import SELF_TESTS, MismatchError
from trainables.training import pack as pack_module
from trainables.training.pack import Pack

MEANS = {"task": "normal_means", "l": 1}
MODELS = [
    MEANS | {"m": 16},
    {"task": "linear_regression", "curriculum": False, "m": 32, "l": 1, "h": 2, "batch_size": 2},
    MEANS | {"m": 256, "dropout": 0.1, "positions": "rotary"},
]
"""Together they use every kernel: fused with narrow and wide heads, and unfused."""


class OfflineDriver:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def select_first_candidate(fallback, arguments, backend):
    list_candidates = CANDIDATES.get(fallback.__name__, lambda *_: {})
    return next(iter(list_candidates(*arguments).values()), None)


def compile_kernels(architecture, precisions):
    shared_bytes, run = {}, triton.JITFunction.run

    def compile_without_launch(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        assert not re.search(r"\s(atom|red)\.", kernel.asm["ptx"]), f"{kernel.name} has atomics"
        shared_bytes[kernel.name] = max(shared_bytes.get(kernel.name, 0), kernel.metadata.shared)

    triton.runtime.driver.set_active(OfflineDriver(architecture))
    triton.JITFunction.run = compile_without_launch
    cuda.select_kernel, cuda._passes_self_test = select_first_candidate, lambda *_: True
    for name, kernel in cuda._SHAPE_INDEPENDENT_KERNELS.items():
        with suppress(MismatchError):  # Nothing is launched, so the outputs are uninitialized.
            SELF_TESTS[name](kernel, getattr(reference, name), torch.device("cpu"))
    pack_module.select_training_backend = lambda *_: Backend("triton", "cpu", is_training=True)
    for precision in precisions:
        for settings in MODELS:
            pack = Pack([Cell.from_config(settings | {"precision": precision})])
            pack.train_chunk(1)
    return shared_bytes


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]), sys.argv[2:])))
