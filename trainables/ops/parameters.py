"""A pack's parameters as views of one buffer, and the buffers of their gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT = 16
"""In elements. Triton vectorizes an access only if its address and stride are multiples of this."""


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class ParameterLayout:
    """The position of each parameter in a row of a (runs, row_size) buffer.

    Each starts at a multiple of `alignment`. Stored states have an alignment of 1.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], alignment: int = 1) -> None:
        self.shapes = shapes
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        self.padded_sizes = [round_up(size, alignment) for size in self.sizes]

    def split(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return a view of each parameter. `buffer` is one row or several."""
        columns = zip(buffer.split(self.padded_sizes, -1), self.sizes, strict=True)
        return {
            name: column[..., :size].view((*buffer.shape[:-1], *shape))
            for (name, shape), (column, size) in zip(self.shapes.items(), columns, strict=True)
        }

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return a new buffer from one (runs, ...) tensor for each parameter."""
        columns = []
        for tensor, size, padded_size in zip(tensors, self.sizes, self.padded_sizes, strict=True):
            column = tensor.reshape(len(tensor), size)
            padding = padded_size - size
            columns.append(functional.pad(column, (0, padding)) if padding else column)
        return torch.cat(columns, dim=1)

    def convert(self, buffer: Tensor, source: "ParameterLayout") -> Tensor:
        """Return the rows of `buffer`, which has the layout `source`, in this layout."""
        if source.padded_sizes == self.padded_sizes:
            return buffer
        return self.concatenate(list(source.split(buffer).values()))


class GradientBuffer:
    """One parameter's gradient, as partial sums that a kernel writes and the optimizer adds.

    That needs no atomics, no reduction launch and no concatenation.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.shape, self.device = parameter.shape, parameter.device
        self.partial_sums: Tensor | None = None
        """(runs, splits, padded size). The padding stays zero."""
        self.is_written = False
        self.unclaimed: Tensor | None = None
        self.deferred: Any = None
        """A `WeightGradient` that has yet to write the partial sums, and those of the bias."""

    def acquire(self, split_count: int) -> Tensor:
        """Return the partial sums for the caller to overwrite. The memory is reused each step."""
        if self.partial_sums is None or self.partial_sums.shape[1] != split_count:
            size = round_up(self.shape[1:].numel())
            self.partial_sums = torch.zeros(self.shape[0], split_count, size, device=self.device)
        self.is_written = True
        return self.partial_sums

    def add(self, grad: Tensor) -> None:
        """Add a gradient of the parameter's own shape."""
        if self.is_written:
            assert self.partial_sums is not None
            self._unpad(self.partial_sums[:, 0]).add_(grad)
        else:
            self._unpad(self.acquire(1)[:, 0]).copy_(grad)

    def compute_sum(self) -> Tensor:
        assert self.partial_sums is not None
        return self._unpad(self.partial_sums.sum(1))

    def _unpad(self, rows: Tensor) -> Tensor:
        return rows[:, : self.shape[1:].numel()].view(self.shape)


def get_gradient_buffer(parameter: Tensor) -> GradientBuffer:
    """Return the parameter's own buffer, or a temporary one if it has none or it is taken."""
    buffer: GradientBuffer | None = getattr(parameter, "gradient_buffer", None)
    return GradientBuffer(parameter) if buffer is None or buffer.is_written else buffer


def claim_gradient(parameter: Tensor) -> Tensor:
    """Return memory for a gradient that a CPU kernel hands to autograd.

    The first claim in a pack's backward pass gets the parameter's columns of `Gradients.total`.
    """
    buffer: GradientBuffer | None = getattr(parameter, "gradient_buffer", None)
    if buffer is None or buffer.unclaimed is None:
        return parameter.new_empty(parameter.shape)
    columns, buffer.unclaimed = buffer.unclaimed, None
    return columns


class Gradients:
    """The gradients of a pack's parameters in its latest backward pass."""

    def __init__(
        self, parameters: Sequence[Tensor], layout: ParameterLayout, updates_early: bool = False
    ) -> None:
        """With `updates_early`, a weight may be updated once its own gradient's inputs exist.

        That is wrong if the rest of the backward pass reads it, as it would a detached alias.
        """
        self.parameters, self.layout, self.updates_early = parameters, layout, updates_early
        self.buffers = [GradientBuffer(parameter) for parameter in parameters]
        self.autograd_results: list[Tensor | None] = [None] * len(parameters)
        self.optimizer_cache: dict[object, Tensor] = {}
        """For tensors that an optimizer kernel derives from the addresses of the buffers."""
        for parameter, buffer in zip(parameters, self.buffers, strict=True):
            parameter.gradient_buffer = buffer  # type: ignore[attr-defined]
        self.total: Tensor | None = None
        """On a CPU, the buffer that `concatenate` fills and returns."""
        self._columns: Sequence[Tensor | None] = [None] * len(parameters)
        if parameters[0].is_cpu:
            self.total = parameters[0].new_zeros(len(parameters[0]), sum(layout.padded_sizes))
            self._columns = list(layout.split(self.total).values())
        self._ones = parameters[0].new_ones(len(parameters[0]))

    def backpropagate(self, losses: Tensor) -> None:
        """Compute the gradient of each run's loss."""
        for buffer, columns in zip(self.buffers, self._columns, strict=True):
            buffer.is_written, buffer.unclaimed, buffer.deferred = False, columns, None
        # Given an output gradient, `torch.autograd.grad` would import sympy, which takes 0.4 s.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.graph._engine_run_backward(
                (losses,),
                grad_tensors=(self._ones,),
                keep_graph=False,
                create_graph=False,
                inputs=tuple(self.parameters),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        self.autograd_results = [
            torch.zeros_like(parameter) if grad is None and not buffer.is_written else grad
            for parameter, buffer, grad in zip(self.parameters, self.buffers, grads, strict=True)
        ]

    def _run_deferred(self) -> None:
        """Launch the deferred products in the order of the backward pass, and wait for them."""
        buffers = [buffer for buffer in reversed(self.buffers) if buffer.deferred]
        for buffer in buffers:
            buffer.deferred.launch()
        for buffer in buffers:
            buffer.deferred.join()
            buffer.deferred = None

    def collect_partial_sums(self) -> list[Tensor]:
        """Move autograd's results into the buffers, and return each parameter's partial sums."""
        self._run_deferred()
        for buffer, grad in zip(self.buffers, self.autograd_results, strict=True):
            if grad is not None:
                buffer.add(grad)
        self.autograd_results = [None] * len(self.buffers)
        return [buffer.partial_sums for buffer in self.buffers if buffer.partial_sums is not None]

    def concatenate(self) -> Tensor:
        """Return the gradients in the layout of the weights. A CPU reuses the buffer each step."""
        self._run_deferred()
        grads = []
        for buffer, grad in zip(self.buffers, self.autograd_results, strict=True):
            if buffer.is_written:
                grad = buffer.compute_sum() if grad is None else buffer.compute_sum() + grad
            assert grad is not None
            grads.append(grad)
        if self.total is None:
            return self.layout.concatenate(grads)
        for columns, grad in zip(self._columns, grads, strict=True):
            if columns is not None and columns.data_ptr() != grad.data_ptr():
                columns.copy_(grad)
        return self.total
