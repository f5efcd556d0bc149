"""A linear layer and an MLP of any width, as matrix products.

`chained_blocks.py` describes the options `addend` and `returns_input`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainables.ops.cuda.matmul import MatmulTiles, launch_matmul
from trainables.ops.cuda.tiles import make_dense, pass_parameter
from trainables.ops.cuda.weight_gradient import WeightGradient
from trainables.ops.precision import get_precision
from trainables.ops.reference import Affine


class DenseTiles(NamedTuple):
    forward: MatmulTiles
    input_gradient: MatmulTiles
    weight_gradient: MatmulTiles


def _get_activation_type() -> torch.dtype:
    """In bf16 a product's output is stored in bf16, as under autocast."""
    return torch.bfloat16 if get_precision() == "bf16" else torch.float32


def _forward_layer(
    ctx: Any, x: Tensor, layer: Affine, addend: Tensor | None, **epilogue: Any
) -> Tensor:
    weight, bias = layer
    dtype = _get_activation_type() if addend is None else torch.float32
    out = x.new_empty(*bias.shape, x.shape[2], dtype=dtype)
    launch_matmul(
        weight, x, (out, out.stride(0)), ctx.tiles.forward, ctx.precision, pass_parameter(bias),
        addend=addend, **epilogue,
    )  # fmt: skip
    return out


def _backpropagate_layer(
    ctx: Any, x: Tensor, layer: Affine, out_grad: Tensor, needs_x_grad: bool = True, **epilogue: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias."""
    x_grad = None
    if needs_x_grad:
        x_grad = torch.empty_like(x)
        launch_matmul(
            layer[0].mT, out_grad, (x_grad, x_grad.stride(0)), ctx.tiles.input_gradient,
            ctx.precision, **epilogue,
        )  # fmt: skip
    gradient = WeightGradient(x, layer, out_grad, ctx.tiles.weight_gradient, ctx.precision)
    return x_grad, *gradient.autograd_results


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiles: DenseTiles, x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.tiles, ctx.precision, ctx.layer = tiles, get_precision(), (weight, bias)
        dense = make_dense(x)
        ctx.save_for_backward(dense)
        return _forward_layer(ctx, dense, ctx.layer, addend), x

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, skip_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (x,), out_grad, needs_grad = ctx.saved_tensors, make_dense(out_grad), ctx.needs_input_grad
        grads = _backpropagate_layer(ctx, x, ctx.layer, out_grad, needs_grad[1], addend=skip_grad)
        return None, *grads, out_grad if needs_grad[4] else None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiles: DenseTiles, tanh: bool, x: Tensor, addend: Tensor | None, *layers: Tensor
    ) -> Tensor:
        ctx.tiles, ctx.precision, ctx.is_residual = tiles, get_precision(), addend is x
        ctx.first, ctx.second, x = layers[:2], layers[2:], make_dense(x)
        slopes = x.new_empty(*ctx.first[1].shape, x.shape[2], dtype=_get_activation_type())
        epilogue = "gelu_tanh" if tanh else "gelu"
        hidden = _forward_layer(ctx, x, ctx.first, None, epilogue=epilogue, slopes=slopes)
        ctx.save_for_backward(x, hidden, slopes)
        return _forward_layer(ctx, hidden, ctx.second, addend)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden, slopes), out_grad = ctx.saved_tensors, make_dense(out_grad)
        grad, *second_grads = _backpropagate_layer(
            ctx, hidden, ctx.second, out_grad, epilogue="multiply", slopes=slopes
        )
        assert grad is not None
        skip_grad = out_grad if ctx.is_residual else None
        x_grad, *first_grads = _backpropagate_layer(ctx, x, ctx.first, grad, addend=skip_grad)
        addend_grad = out_grad if ctx.needs_input_grad[3] and not ctx.is_residual else None
        return None, None, x_grad, addend_grad, *first_grads, *second_grads


def linear(
    tiles: DenseTiles,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    addend: Tensor | None = None,
    returns_input: bool = False,
) -> Any:
    out, skip = _Linear.apply(tiles, x, weight, bias, addend)
    return (out, skip) if returns_input else out


def mlp(
    tiles: DenseTiles,
    x: Tensor,
    first: Affine,
    second: Affine,
    tanh: bool,
    addend: Tensor | None = None,
) -> Tensor:
    return _Mlp.apply(tiles, tanh, x, addend, *first, *second)
