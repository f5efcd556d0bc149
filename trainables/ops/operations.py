"""The elementary operations. `reference.py` defines them; a backend may replace each one."""

from typing import NamedTuple

from torch import Tensor

from trainables.ops import reference
from trainables.ops.backend import define_composite_operation, define_operation

adam_step = define_operation(reference.adam_step)
sum_gradients = define_composite_operation(reference.sum_gradients)
attention = define_operation(reference.attention)
layer_norm = define_operation(reference.layer_norm)
linear = define_operation(reference.linear)
linear_attention = define_operation(reference.linear_attention)
rotate = define_operation(reference.rotate)
mlp = define_operation(reference.mlp)
hash_splitmix64 = define_operation(reference.hash_splitmix64)
draw_signed_uniform = define_operation(reference.draw_signed_uniform)


class Dropout(NamedTuple):
    """One dropout layer in one step. Call it to apply the mask."""

    keys: Tensor
    """(runs,) int64."""
    salt: int
    """Distinguishes the layers that share `keys`."""
    rate: float

    def __call__(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self)


@define_composite_operation
def add_positions(x: Tensor, table: Tensor, length: int) -> Tensor:
    """Add the first `length` rows of `table`, (runs, positions, channels), to each sequence."""
    return (x.unflatten(2, (-1, length)) + table.mT[:, :, None, :length]).flatten(2)


@define_composite_operation
def select_positions(x: Tensor, length: int, stride: int) -> Tensor:
    """Return the positions 0, `stride`, ... of each sequence."""
    return x.unflatten(2, (-1, length))[..., ::stride].flatten(2)


@define_composite_operation
def mean_squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return each run's loss, for inputs of shape (runs, batch, prompt lengths, outputs)."""
    return (predictions - targets).square().mean((1, 2, 3))


@define_composite_operation
def apply_dropout(x: Tensor, dropout: Dropout) -> Tensor:
    """Zero element i of each run if its uniform draw i is below the rate, and rescale the rest."""
    draws = draw_signed_uniform(hash_splitmix64(dropout.keys ^ dropout.salt), x[0].numel())
    is_kept = draws.view(x.shape).add_(1).mul_(0.5) >= dropout.rate
    return x * is_kept / (1 - dropout.rate)
