"""Properties of a model that are determined by running it on random weights and tokens."""

import functools

import torch

from trainables.keys import Keys
from trainables.models.base import Model, Weights
from trainables.ops.backend import REFERENCE, Backend
from trainables.ops.precision import use_fp32
from trainables.tasks.base import Layout

_TOLERANCE = 1e-4
"""Relative to the effect of the tokens on the outputs."""


def draw_probe_weights(model: Model, layout: Layout) -> tuple[Weights, Weights]:
    """Return one run's initial weights, and perturbed ones in which no layer is switched off."""
    keys = Keys.from_seeds([0])
    initial = model.initial_weights(layout, keys)
    noise = {name: keys.fork(name).normal(*w.shape[1:]) for name, w in initial.items()}
    return initial, {k: w + 0.2 * noise[k] / w.shape[-1] ** 0.5 for k, w in initial.items()}


@functools.cache
@torch.no_grad()
def supports_substitution(model: Model, layout: Layout, length: int) -> bool:
    """Return whether `forward_substituted` agrees with `forward` on prompts of `length` tokens."""
    with Backend(REFERENCE, "cpu").activate(), use_fp32(torch.device("cpu")):
        _, weights = draw_probe_weights(model, layout)
        tokens, substitutes = Keys.from_seeds([0, 1]).normal(1, 4, length, layout.inputs)
        try:
            outputs = model.forward_substituted(weights, tokens, substitutes, layout)
        except Exception:
            return False
        last = (length - 1) // layout.stride
        for index in {0, min(1, last), last // 2, last}:
            end = index * layout.stride
            prefix = torch.cat([tokens[:, :, :end], substitutes[:, :, end : end + 1]], 2)
            expected = model.forward(weights, prefix, layout, None)[:, :, -1]
            error = (outputs[:, :, index] - expected).norm()
            if not error <= _TOLERANCE * (expected - expected.mean(1, keepdim=True)).norm():
                return False
    return True
