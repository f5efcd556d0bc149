"""Applies an optimizer to fixed gradients with the names and shapes of a cell's parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.keys import Keys
from trainables.ops.parameters import ParameterLayout
from trainables.optimizers.base import Optimizer, Update

_STEPS = (0, 1, 1000, 1_000_000)
_PERIOD = 2**16 + 1
"""Draws repeat after this prime number of values, because copying is faster than drawing."""


def _draw_rows(keys: Keys, size: int) -> Tensor:
    return (
        keys.normal(min(size, _PERIOD)).repeat(1, math.ceil(size / _PERIOD))[:, :size].contiguous()
    )


def compute_weight_changes(
    optimizer: Optimizer, cell: Cell, seeds: Sequence[int]
) -> dict[str, Tensor]:
    """Return each parameter's change, (seeds, *shape). A row's inputs depend only on its seed."""
    layout, keys = ParameterLayout(cell.model.shapes(cell.task.layout)), Keys.from_seeds(seeds)
    flags = [float(optimizer.is_decayed(*entry)) for entry in layout.shapes.items()]
    mask = None if all(flags) else torch.tensor(flags).repeat_interleave(torch.tensor(layout.sizes))
    initial = _draw_rows(keys.fork("weights"), size := sum(layout.sizes))
    weights, decays = initial.clone(), keys.fork("decay").uniform(1)
    state = {key: torch.zeros_like(weights) for key in optimizer.state_keys}
    for step in _STEPS:
        step_keys = keys.fork(f"step {step}")
        gradients = _draw_rows(step_keys.fork("gradients"), size)
        lr = 0.1 * step_keys.fork("lr").uniform(1)
        optimizer.update_weights(
            Update(weights, gradients, state, lr, decays, torch.tensor(step), mask, layout)
        )
    return layout.split(weights - initial)
