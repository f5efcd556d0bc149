"""Adam's update of one tile, which both the optimizer's kernel and a weight gradient's apply."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainables.ops.reference import AdamConfig

UNALIGNED_SETTINGS = ["lr_ptr", "decay_ptr", "step_ptr"]
"""Each step has another address for these. Triton would compile a kernel for each alignment."""


@triton.jit
def _compute_bias_correction(x):
    """Return 1 - exp(x) for x < 0, by its series where the subtraction would cancel."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


@triton.jit
def load_state(state, run, offsets, mask):
    """Return weights and moments. `state` is their pointers and the run stride."""
    start = run * state[3]
    weight = tl.load(state[0] + start + offsets, mask)
    return (
        weight,
        tl.load(state[1] + start + offsets, mask),
        tl.load(state[2] + start + offsets, mask),
    )


@triton.jit
def store_updated_state(state, run, offsets, mask, values, grad, decay_mask, settings):
    """`values` is from `load_state`, and `settings` from `pass_settings`."""
    lr_ptr, decay_ptr, step_ptr, constants = settings
    rate_1, rate_2, log_beta_1, log_beta_2, eps, decoupling = constants
    weight, exp_avg, exp_avg_sq = values
    lr, decay = tl.load(lr_ptr + run), tl.load(decay_ptr + run) * decay_mask
    step = (tl.load(step_ptr) + 1).to(tl.float32)
    grad += decay * (1 - decoupling) * weight
    exp_avg += rate_1 * (grad - exp_avg)
    exp_avg_sq = (1 - rate_2) * exp_avg_sq + rate_2 * grad * grad
    step_size = lr / _compute_bias_correction(step * log_beta_1)
    deviation = tl.sqrt(exp_avg_sq * (1 / _compute_bias_correction(step * log_beta_2)))
    weight -= lr * decay * decoupling * weight
    start = run * state[3]
    tl.store(state[0] + start + offsets, weight - step_size * exp_avg / (deviation + eps), mask)
    tl.store(state[1] + start + offsets, exp_avg, mask)
    tl.store(state[2] + start + offsets, exp_avg_sq, mask)


def pass_settings(lr: Tensor, decay: Tensor, step: Tensor, config: AdamConfig) -> tuple[Any, ...]:
    """None of these is a compile-time constant, so one verified kernel serves every Adam."""
    rates = 1 - config.beta1, 1 - config.beta2
    constants = *rates, *config.log_betas, config.eps, config.is_decoupled
    return lr, decay, step, tuple(map(float, constants))
