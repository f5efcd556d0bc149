"""Adam in one pass over memory."""

import math
from typing import Any

from torch import Tensor

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import Matrix, get_pointer, load_integer, load_masked, store_masked
from trainables.ops.cpu.simd import WIDTH, fma, inlined, sqrt
from trainables.ops.cpu.tensors import launch_per_run
from trainables.ops.parameters import Gradients
from trainables.ops.reference import AdamConfig


@inlined
def compute_adam_scales(lr: float, step: int, config: AdamConfig) -> Any:
    """Return the bias-corrected step size, and the bias correction of sqrt(exp_avg_sq)."""
    return lr / (1 - config.beta1**step), 1 / math.sqrt(1 - config.beta2**step)


@inlined
def apply_adam(
    weight: Any, grad: Any, avg: Any, avg_sq: Any, scales: Any, config: AdamConfig
) -> Any:
    avg = fma(avg, config.beta1, grad * (1 - config.beta1))
    avg_sq = fma(avg_sq, config.beta2, grad * grad * (1 - config.beta2))
    return fma(avg / fma(sqrt(avg_sq), scales[1], config.eps), -scales[0], weight), avg, avg_sq


@Routine
def _update_weights(
    weights: Matrix,
    grads: Matrix,
    exp_avg: Matrix,
    exp_avg_sq: Matrix,
    rate: Matrix,
    weight_decay: Matrix,
    step: Matrix,
    decay_mask: Matrix,
    beta1: float,
    beta2: float,
    eps: float,
    is_decoupled: bool,
) -> None:
    lr, decay = get_pointer(rate, 0, 0)[0], get_pointer(weight_decay, 0, 0)[0]
    config = AdamConfig(beta1, beta2, eps, is_decoupled)
    scales = compute_adam_scales(lr, load_integer(step.address, 0) + 1, config)
    for column in range(0, weights.stride, WIDTH):
        count = weights.stride - column
        decayed = weight = load_masked(weights, 0, column, 1, WIDTH, count)
        grad = load_masked(grads, 0, column, 1, WIDTH, count)
        if decay_mask.address:
            decayed *= load_masked(decay_mask, 0, column, 1, WIDTH, count)
        if is_decoupled:
            weight = fma(decayed, -lr * decay, weight)
        else:
            grad = fma(decayed, decay, grad)
        avg = load_masked(exp_avg, 0, column, 1, WIDTH, count)
        avg_sq = load_masked(exp_avg_sq, 0, column, 1, WIDTH, count)
        weight, avg, avg_sq = apply_adam(weight, grad, avg, avg_sq, scales, config)
        store_masked(weights, 0, column, weight, WIDTH, count)
        store_masked(exp_avg, 0, column, avg, WIDTH, count)
        store_masked(exp_avg_sq, 0, column, avg_sq, WIDTH, count)


def adam_step(
    weights: Tensor,
    gradients: Gradients | Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr: Tensor,
    decay: Tensor,
    step: Tensor,
    config: AdamConfig,
    decay_mask: Tensor | None,
) -> None:
    grads = gradients if isinstance(gradients, Tensor) else gradients.concatenate()
    mask = None if decay_mask is None else decay_mask.expand_as(weights)
    buffers = weights, grads, exp_avg, exp_avg_sq, lr, decay, step.expand(len(lr), 1), mask
    launch_per_run(_update_weights, *buffers, *map(float, config[:3]), config.is_decoupled)
