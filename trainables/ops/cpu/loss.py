"""The mean squared error in two routines. Ten operations in torch take as long as a small model."""

from typing import Any

import torch
from torch import Tensor

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import Matrix, get_pointer
from trainables.ops.cpu.tensors import launch_per_run, make_contiguous


@Routine
def _average_squared_errors(loss: Matrix, predictions: Matrix, targets: Matrix, size: int) -> None:
    total = 0.0
    for i in range(size):
        error = get_pointer(predictions, 0, 0)[i] - get_pointer(targets, 0, 0)[i]
        total += error * error
    get_pointer(loss, 0, 0)[0] = total / size


@Routine
def _scale_errors(
    out: Matrix, d_loss: Matrix, predictions: Matrix, targets: Matrix, size: int
) -> None:
    scale = 2 / size * get_pointer(d_loss, 0, 0)[0]
    for i in range(size):
        error = get_pointer(predictions, 0, 0)[i] - get_pointer(targets, 0, 0)[i]
        get_pointer(out, 0, 0)[i] = error * scale


class _MeanSquaredError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, predictions: Tensor, targets: Tensor) -> Tensor:
        inputs = make_contiguous(predictions), make_contiguous(targets)
        losses = predictions.new_empty(len(predictions))
        launch_per_run(_average_squared_errors, losses, *inputs, targets.shape[1:].numel())
        ctx.save_for_backward(*inputs)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor, None]:
        predictions, targets = ctx.saved_tensors
        out, size = targets.new_empty(targets.shape), targets.shape[1:].numel()
        launch_per_run(_scale_errors, out, d_losses, predictions, targets, size)
        return out, None


def supports_targets(predictions: Tensor, targets: Tensor) -> bool:
    """A plug-in's labels may rely on broadcasting or on type promotion."""
    return (targets.shape, targets.dtype) == (predictions.shape, torch.float32)


def mean_squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    return _MeanSquaredError.apply(predictions, targets)
