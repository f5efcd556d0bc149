"""Runs a recorded operation over the tiles of a tensor, as one autograd function."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.ops.cpu.elementwise import clear_padding, record_copy
from trainables.ops.cpu.program import (
    FIRST_TENSOR,
    INPUT,
    OUTPUT,
    SAVED,
    Launch,
    Program,
    Slot,
    View,
)
from trainables.ops.cpu.tensors import get_slot, make_contiguous, require_runs
from trainables.ops.cpu.threads import count_threads, launch_spans
from trainables.ops.parameters import claim_gradient

TILE_SIZE = 256
"""The tokens in a tile, unless one sequence has more."""


class Parameter(NamedTuple):
    """One run's parameter and its gradient. A vector is a column."""

    values: View
    gradient: View


type Backward = Callable[[View], View]
"""Records a backward pass. It maps the output's gradient to the input's, and may overwrite it."""


class TiledOperation(NamedTuple):
    record: Callable[..., tuple[View, Backward]]
    """Records the forward pass from a program, the input tile, `Parameter`s and `options`."""
    options: tuple[Hashable, ...]
    length: int = 1
    """A tile holds whole sequences of this length."""
    work_per_token: int = 0
    """In multiply-adds, besides one for each parameter."""
    saves_input: bool = True


class _Recording(NamedTuple):
    program: Program
    channel_count: int
    passes: list[np.ndarray]
    """The code of the forward pass, and of the backward pass if there is one."""


@functools.lru_cache(maxsize=1024)
def _record_tile(
    operation: TiledOperation, shapes: tuple[torch.Size, ...], token_count: int, has_backward: bool
) -> _Recording:
    """`shapes` are those of the input and of each parameter, without the run axis."""
    program, ((in_size, stride), *parameter_shapes) = Program(token_count, has_backward), shapes

    def load_tile(row_count: int, is_saved: bool) -> View:
        tile = program.allocate(row_count, is_saved=is_saved)
        if token_count < program.column_count:
            clear_padding(program, tile)
        source = View(INPUT, 0, stride, row_count)
        return record_copy(program, tile, source, column_count=token_count)

    def store_tile(tile: View) -> np.ndarray:
        record_copy(program, View(OUTPUT, 0, stride, 0), tile, column_count=token_count)
        return program.finish_pass()

    parameters = []
    for slot, shape in enumerate(parameter_shapes, FIRST_TENSOR):
        values = View(slot, 0, shape[1:].numel(), shape[0])
        parameters.append(Parameter(values, values._replace(slot=slot + len(parameter_shapes))))
    x = load_tile(in_size, operation.saves_input)
    out, backward = operation.record(program, x, parameters, *operation.options)
    passes = [store_tile(out)]
    if has_backward:
        passes.append(store_tile(backward(load_tile(out.row_count, False))))
    return _Recording(program, out.row_count, passes)


class _Scratch(threading.local):
    """The scratch memory of each span. Sharing it between operations keeps it in cache."""

    def __init__(self) -> None:
        self.buffers: dict[int, Tensor] = {}

    def acquire(self, span_index: int, size: int) -> Tensor:
        if len(self.buffers.get(span_index, ())) < size:
            self.buffers[span_index] = torch.empty(size, dtype=torch.float32, device="cpu")
        return self.buffers[span_index]


_scratch = _Scratch()


class _Tiling:
    """The tiles of one call, in a span for each thread. They do not depend on the run count."""

    def __init__(self, operation: TiledOperation, tensors: Sequence[Tensor], has_backward: bool):
        shapes = tuple(tensor.shape[1:] for tensor in tensors)
        (run_count, _, token_count), length = tensors[0].shape, operation.length
        work = token_count * (operation.work_per_token + sum(s.numel() for s in shapes[1:]))
        thread_count, sequence_count = count_threads(work), token_count // length
        tile_size = length * max(1, min(TILE_SIZE // length, -(-sequence_count // thread_count)))
        self.tile_size, tile_count = tile_size, -(-token_count // tile_size)
        span_count = min(thread_count, tile_count)
        self.bounds = [tile_count * i // span_count for i in range(span_count + 1)]
        self.full, self.last = (
            _record_tile(operation, shapes, size, has_backward)
            for size in (tile_size, token_count - (tile_count - 1) * tile_size)
        )
        programs = self.full.program, self.last.program
        self.scratch_size = max(program.max_scratch_size for program in programs)
        self.saved_shape = run_count, tile_count, max(program.sizes[SAVED] for program in programs)

    def launch(self, pass_index: int, buffers: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        """`buffers` is the saved values, the input, the output and the parameters.

        `gradients` has the parameters' gradients for each span.
        """
        (saved, x, out, *parameters), calls = buffers, []
        run_count, tile_count, saved_size = self.saved_shape
        for index, start in enumerate(self.bounds[:-1]):
            scratch, stop = _scratch.acquire(index, self.scratch_size), self.bounds[index + 1]
            first_token, tensors = start * self.tile_size, [*parameters, *gradients[index]]
            slots = [Slot(0), Slot(0, 0, 1), Slot(first_token, 0, self.tile_size)]
            slots += Slot(scratch.data_ptr()), get_slot(saved, start * saved_size, saved_size)
            slots += (get_slot(tensor, first_token, self.tile_size) for tensor in (x, out))
            slots += map(get_slot, tensors)
            last = self.last if stop == tile_count else self.full
            codes = self.full.passes[pass_index], last.passes[pass_index]
            references = self, scratch, buffers, tensors
            calls.append(Launch.create(codes, slots, (run_count, stop - start), references))
        launch_spans(calls)

    def run_forward(self, x: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors that the backward pass needs."""
        saved = x.new_empty(self.saved_shape)
        out = x.new_empty(len(x), self.full.channel_count, x.shape[2])
        x, *contiguous = map(make_contiguous, (x, *parameters))
        self.launch(0, (saved, x, out, *contiguous), [()] * len(self.bounds))
        return out, [saved, *contiguous]


class _TiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, x: Tensor, *parameters: Tensor) -> Tensor:
        out, saved = tiling.run_forward(x, *parameters)
        ctx.tiling, ctx.shape, ctx.parameters = tiling, x.shape, parameters
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (saved, *parameters), d_x = ctx.saved_tensors, d_out.new_empty(ctx.shape)
        trained = [parameter for parameter in ctx.parameters if parameter.is_floating_point()]
        sums = list(map(claim_gradient, trained))
        terms = [[d_out.new_empty(s.shape) for s in sums] for _ in ctx.tiling.bounds[2:]]
        ctx.tiling.launch(1, (saved, make_contiguous(d_out), d_x, *parameters), [sums, *terms])
        for span_terms in terms:
            sums = [total.add_(term) for total, term in zip(sums, span_terms, strict=True)]
        return None, d_x, *sums, *[None] * (len(parameters) - len(sums))


def apply_tiled(operation: TiledOperation, x: Tensor, *parameters: Tensor) -> Tensor:
    """Apply `operation` to `x`, (runs, channels, tokens). Dropout keys must come last."""
    tensors = x, *parameters
    require_runs(tensors)
    if x.shape[2] % operation.length:
        raise ValueError(f"{x.shape[2]} tokens are not a multiple of length = {operation.length}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _TiledFunction.apply(_Tiling(operation, tensors, True), *tensors)
    return _Tiling(operation, tensors, False).run_forward(*tensors)[0]
