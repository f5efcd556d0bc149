"""The mean squared error, in one launch in each direction. One program owns one run."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.cuda.tiles import launch, make_dense

_BLOCK = 1024


@triton.jit
def _squared_error_kernel(
    predictions_ptr, targets_ptr, loss_ptr, grad_ptr, size, BLOCK: tl.constexpr
):
    """Write the loss. If `grad_ptr` is given, read the loss's gradient and write that one."""
    run = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        offsets, mask = run * size + indices, indices < size
        errors = tl.load(predictions_ptr + offsets, mask, 0.0).to(tl.float32)
        errors -= tl.load(targets_ptr + offsets, mask, 0.0).to(tl.float32)
        squares += errors * errors
        if grad_ptr is not None:
            tl.store(grad_ptr + offsets, errors * (tl.load(loss_ptr + run) * 2 / size), mask)
    if grad_ptr is None:
        tl.store(loss_ptr + run, tl.sum(squares) / size)


class _MeanSquaredError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, predictions: Tensor, targets: Tensor) -> Tensor:
        inputs = make_dense(predictions), make_dense(targets)
        losses = predictions.new_empty(len(predictions), dtype=torch.float32)
        ctx.grid, ctx.sizes = (len(losses),), (predictions[0].numel(), _BLOCK)
        launch(_squared_error_kernel, ctx.grid, *inputs, losses, None, *ctx.sizes)
        ctx.save_for_backward(*inputs)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = ctx.saved_tensors
        grad = torch.empty_like(inputs[0])
        launch(_squared_error_kernel, ctx.grid, *inputs, make_dense(loss_grad), grad, *ctx.sizes)
        return grad, -grad if ctx.needs_input_grad[1] else None


def mean_squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    return _MeanSquaredError.apply(predictions, targets)
