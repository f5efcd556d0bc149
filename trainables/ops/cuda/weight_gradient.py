"""A linear layer's gradients. Only the optimizer reads them, so they can wait until its update.

They then run on a second stream, beside the rest of the backward pass. A gradient that is complete
in one tile is not stored: the product's epilogue applies Adam to it.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

from trainables.ops.cuda.matmul import MatmulTiles, count_output_tiles, launch_matmul
from trainables.ops.cuda.tiles import MAX_SPLITS, GradientOutputs
from trainables.ops.parameters import round_up
from trainables.ops.reference import Affine

_MIN_DEFERRED_WIDTH = 32
"""A narrower product takes less time than the streams' synchronisation."""
_TARGET_PROGRAM_COUNT = 512


def is_deferrable(weight: Tensor) -> bool:
    return weight.dim() == 3 and min(weight.shape[1:]) >= _MIN_DEFERRED_WIDTH


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _choose_split_size(weight: Tensor, token_count: int, tiles: MatmulTiles) -> int:
    """Return the tokens in each partial sum: as many as still leave enough programs."""
    run_count, outputs, inputs = weight.shape
    tile_count = run_count * count_output_tiles(outputs, inputs, tiles)
    max_split_count = min(MAX_SPLITS, triton.cdiv(_TARGET_PROGRAM_COUNT, tile_count))
    # With this many tokens, a split's partial sums are a quarter of the size of its activations.
    min_size = triton.cdiv(4 * inputs * outputs, inputs + outputs)
    return round_up(max(min_size, triton.cdiv(token_count, max_split_count)), 64)


class WeightGradient:
    """The product out_grad @ x^T and the bias's gradient, created after the weight's last use."""

    def __init__(
        self, x: Tensor, layer: Affine, out_grad: Tensor, tiles: MatmulTiles, precision: str
    ) -> None:
        split_size = _choose_split_size(layer[0], x.shape[2], tiles)
        self.split_count = triton.cdiv(x.shape[2], split_size)
        grads, self._event = GradientOutputs(layer, self.split_count), None
        self.update: tuple[Any, ...] | None = None
        """If the optimizer sets these arguments of `launch_matmul`, the weight is updated."""
        self.is_update_early = False
        self.can_update = self.split_count == 1 and tiles.adam != "skip"
        self._launch = functools.partial(
            launch_matmul, out_grad, x.mT, grads.arguments[0], tiles, precision,
            row_sums=grads.arguments[1], split_size=split_size,
        )  # fmt: skip
        if is_deferrable(layer[0]) and all(grads.has_own_buffers):
            grads.buffers[0].deferred = self
            self._event = torch.cuda.current_stream().record_event() if x.is_cuda else None
        else:
            self._launch()
        self.autograd_results = grads.get_autograd_results()

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        if self._event is None:
            yield
            return
        stream = _get_side_stream(torch.device("cuda", torch.cuda.current_device()))
        stream.wait_event(self._event)
        with torch.cuda.stream(stream):
            yield
        self._event = stream.record_event()

    def launch(self) -> None:
        if self.update is None or self.is_update_early:
            with self._use_side_stream():
                self._launch(update=self.update)
        else:
            self._launch(update=self.update)

    def join(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)
