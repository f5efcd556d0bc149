"""Training steps captured once and then replayed, which removes nearly all of their Python.

On a GPU the capture is a CUDA graph. On a CPU it is a list of the operations that were run.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from trainables.ops.errors import raise_if_fatal

type Step = Callable[[], None]
type Capture = Callable[[Step], Step]

_CHECKED_CALLS = 2  # One would not show that a replay continues from the one before.
_TOLERANCE = 1e-2
"""Of the change in state. A plug-in's operations may add in any order, and Adam magnifies that."""

log = logging.getLogger(__name__)


class CapturedStep:
    """Runs a function that keeps all that it changes in `state`, in place.

    The first `eager_call_count` calls of a stage are eager. They compile and tune the kernels, and
    spare a task that changes at every step from being captured.
    """

    def __init__(
        self, capture: Capture | None, state: Sequence[Tensor], eager_call_count: int
    ) -> None:
        self.capture, self.state, self.eager_call_count = capture, state, eager_call_count
        self.replay: Step | None = None
        self.inputs: list[Tensor] = []
        self.stage: object = None
        self.calls_in_stage, self.is_eager_fallback = 0, False

    def set_stage(self, stage: object) -> None:
        """Discard the capture if `stage` has changed. Within a stage, steps must not differ."""
        if stage != self.stage:
            self.stage, self.calls_in_stage, self.replay = stage, 0, None

    def run(self, step: Callable[..., None], *inputs: Tensor) -> None:
        """Call `step(*inputs)`. A replay reads copies of `inputs`, at fixed addresses."""
        is_due = self.calls_in_stage == self.eager_call_count and not self.is_eager_fallback
        if self.capture and is_due:
            self.inputs = [tensor.clone() for tensor in inputs]
            self._capture_and_verify(self.capture, partial(step, *self.inputs))
        if self.replay:
            for copy, tensor in zip(self.inputs, inputs, strict=True):
                copy.copy_(tensor)
            self.replay()
        else:
            step(*inputs)
        self.calls_in_stage += 1

    def _capture_and_verify(self, capture: Capture, step: Step) -> None:
        initial = [tensor.clone() for tensor in self.state]
        try:
            expected = list(self._compute_changes(step, initial))
            replay = capture(step)
            if not all(map(_is_close, self._compute_changes(replay, initial), expected)):
                raise RuntimeError("the replay and the eager step give different results")
            self.replay = replay
        except RuntimeError as error:
            raise_if_fatal(error)
            log.warning("This pack runs its steps eagerly, which is slower: %s", error)
            self.is_eager_fallback = True
        finally:
            self._restore_state(initial)

    def _restore_state(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.state, values, strict=True):
            tensor.copy_(value)

    def _compute_changes(self, step: Step, initial: Sequence[Tensor]) -> Iterator[Tensor]:
        self._restore_state(initial)
        for _ in range(_CHECKED_CALLS):
            step()
        return (after - before for after, before in zip(self.state, initial, strict=True))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare run by run, so that a diverged run hides nothing."""
    actual, expected = (t.reshape(len(torch.atleast_1d(t)), -1) for t in (actual, expected))
    error, size = (actual - expected).abs_().sum(1), expected.abs().sum(1)
    return bool(((error <= _TOLERANCE * size) | ~size.isfinite()).all())
