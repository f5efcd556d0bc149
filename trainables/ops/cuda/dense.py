"""A linear layer and an MLP of any width, as matrix products."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from trainables.ops.cuda.matmul import MatmulTiles, launch_matmul
from trainables.ops.cuda.tiles import GradientOutputs, get_dot_precision, make_dense, pass_parameter
from trainables.ops.parameters import round_up
from trainables.ops.reference import Affine


class DenseTiles(NamedTuple):
    forward: MatmulTiles
    input_gradient: MatmulTiles
    weight_gradient: MatmulTiles


def _forward_layer(ctx: Any, x: Tensor, layer: Affine, **epilogue: Any) -> Tensor:
    """In bf16 the output is stored in bf16, as under autocast."""
    weight, bias = layer
    dtype = torch.bfloat16 if ctx.precision == "bf16" else torch.float32
    out = x.new_empty(*bias.shape, x.shape[2], dtype=dtype)
    launch_matmul(
        weight, x, (out, out.stride(0)), ctx.tiles.forward, ctx.precision, pass_parameter(bias),
        **epilogue,
    )  # fmt: skip
    return out


def _compute_input_gradient(
    ctx: Any, x: Tensor, weight: Tensor, out_grad: Tensor, **epilogue: Any
) -> Tensor:
    x_grad = x.new_empty(x.shape)
    out = x_grad, x_grad.stride(0)
    launch_matmul(weight.mT, out_grad, out, ctx.tiles.input_gradient, ctx.precision, **epilogue)
    return x_grad


def _compute_layer_gradients(
    ctx: Any, x: Tensor, layer: Affine, out_grad: Tensor
) -> list[Tensor | None]:
    _, outputs, inputs = layer[0].shape
    # With this many tokens, a split's partial sums are a quarter of the size of its activations.
    split_size = round_up(triton.cdiv(4 * inputs * outputs, inputs + outputs), 64)
    grads = GradientOutputs(layer, triton.cdiv(x.shape[2], split_size))
    launch_matmul(
        out_grad, x.mT, grads.arguments[0], ctx.tiles.weight_gradient, ctx.precision,
        row_sums=grads.arguments[1], split_size=split_size,
    )  # fmt: skip
    return grads.get_autograd_results()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: DenseTiles, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.tiles, ctx.precision, ctx.layer = tiles, get_dot_precision(), (weight, bias)
        x = make_dense(x)
        ctx.save_for_backward(x)
        return _forward_layer(ctx, x, ctx.layer)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), out_grad, x_grad = ctx.saved_tensors, make_dense(out_grad), None
        layer_grads = _compute_layer_gradients(ctx, x, ctx.layer, out_grad)
        if ctx.needs_input_grad[1]:
            x_grad = _compute_input_gradient(ctx, x, ctx.layer[0], out_grad)
        return None, x_grad, *layer_grads


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: DenseTiles, tanh: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.tiles, ctx.precision = tiles, get_dot_precision()
        ctx.first, ctx.second, x = parameters[:2], parameters[2:], make_dense(x)
        dtype = torch.bfloat16 if ctx.precision == "bf16" else torch.float32
        slopes = x.new_empty(*ctx.first[1].shape, x.shape[2], dtype=dtype)
        epilogue = "gelu_tanh" if tanh else "gelu"
        hidden = _forward_layer(ctx, x, ctx.first, epilogue=epilogue, slopes=slopes)
        ctx.save_for_backward(x, hidden, slopes)
        return _forward_layer(ctx, hidden, ctx.second)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden, slopes), out_grad = ctx.saved_tensors, make_dense(out_grad)
        second_grads = _compute_layer_gradients(ctx, hidden, ctx.second, out_grad)
        grad = _compute_input_gradient(
            ctx, hidden, ctx.second[0], out_grad, epilogue="multiply", slopes=slopes
        )
        first_grads = _compute_layer_gradients(ctx, x, ctx.first, grad)
        x_grad = _compute_input_gradient(ctx, x, ctx.first[0], grad)
        return None, None, x_grad, *first_grads, *second_grads


def linear(tiles: DenseTiles, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Linear.apply(tiles, x, weight, bias)


def mlp(tiles: DenseTiles, x: Tensor, first: Affine, second: Affine, tanh: bool) -> Tensor:
    return _Mlp.apply(tiles, tanh, x, *first, *second)
