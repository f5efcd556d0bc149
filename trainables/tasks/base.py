"""The task interface: a prior over functions, its prompts, and its loss.

In shapes, `...` is the shape of the keys: (runs, batch) in training and (samples,) in evaluation.
`prompt lengths` is `len(task.lengths)`.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from trainables.component import Component
from trainables.keys import Keys
from trainables.settings import Count
from trainables.tasks.pool import Pool

__all__ = ["Layout", "Prompts", "Task"]


@dataclass(frozen=True)
class Layout:
    """The sizes of a model's input and output."""

    length: int
    """The number of tokens per prompt."""
    inputs: int
    """The number of features per input token."""
    outputs: int
    """The number of features per output position."""
    stride: int = 1
    """The output positions are 0, stride, 2 * stride, ..."""

    reads_last_output_only: ClassVar[bool] = False
    """Whether `Task.read` ignores all output positions but the last."""


class SinglePredictionLayout(Layout):
    """The flag is not a field, because a layout's fields are in stored plug-in fingerprints."""

    reads_last_output_only = True


@runtime_checkable
class SupportsSubstitution(Protocol):
    """An optional method of the `model` of `Task.predict`."""

    def apply_substituted(self, tokens: Tensor, substitutes: Tensor) -> Tensor | None:
        """Return the result of `Model.forward_substituted`, or None if that is incorrect."""


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts. The leading axes of every tensor are the shape of its keys."""

    functions: Tensor
    """(..., parameters): each prompt's function. Only `sees_the_truth` estimators read it."""
    tokens: Tensor
    """(..., length, inputs): the model's float32 input."""
    labels: Tensor
    """(..., prompt lengths, outputs): the second argument of the loss in training."""
    targets: Tensor
    """(..., prompt lengths, outputs): the noiseless labels, which replace them in evaluation."""


class Task(Component):
    """A prior over functions and a distribution of prompts per function. Its fields are grid keys.

    A subclass defines `between`, `layout`, `draw_functions` and `draw_prompts`.
    """

    kind = "task"

    between: ClassVar[tuple[str | Mapping[str, Any], str | Mapping[str, Any]]]
    """The memorising estimator and the generalising estimator, as a grid lists baselines."""
    method: ClassVar[str] = "mixture_weight"
    """The name of the primary method of estimating the transition."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Default values of grid keys that are not task fields, such as `model` and `lr`."""
    samples: ClassVar[int] = 1280
    """The default number of test prompts."""
    shifts: ClassVar[Sequence[str]] = ()
    """The shift names that `draw_shifted` supports. A name that takes a value ends in `=`."""
    pool_shifts: ClassVar[Sequence[str]] = ()
    """The names in `shifts` whose functions come from the training pool, not from the prior."""
    training_only: ClassVar[Sequence[str]] = ()
    """Fields that do not affect test prompts. Cells that differ only in these share baselines."""
    needs_causal_model: ClassVar[bool] = True
    """Whether later tokens contain information about the labels of earlier predictions."""
    predicts_its_function: ClassVar[bool] = False
    """Whether predictions and pool members are in one vector space, so both can be projected."""

    prompts: Count | None = None
    """The size of a fixed pool of training prompts. None draws new prompts at every step."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """The sizes of the model's input and output for this task."""

    @abstractmethod
    def draw_functions(self, keys: Keys) -> Tensor:
        """Draw one function from the prior per key.

        Args:
            keys: The only permitted source of randomness, (...).

        Returns:
            The functions' parameters, (..., parameters), on the device of `keys`.
        """

    def select_functions(self, pool: Pool, keys: Keys, shift: str, value: float | None) -> Tensor:
        """Select the function of each prompt. The default is one uniform pool member.

        Override it if a prompt combines several members, in training or in one of `pool_shifts`.

        Args:
            pool: The training pool. It is empty, and so gives fresh functions, for `prior` and
                for a shift that is not in `pool_shifts`.
            keys: The only permitted source of randomness, (...).
            shift: `train`, `prior`, or a name in `shifts` without its `=`.
            value: The number after the `=`, or None if the distribution has no value.

        Returns:
            The `functions` of `draw_prompts` and `draw_shifted`, (..., parameters).
        """
        return self.draw_functions(pool.draw_members(keys))

    @abstractmethod
    def draw_prompts(self, functions: Tensor, keys: Keys) -> Prompts:
        """Draw one prompt per function.

        Args:
            functions: The result of `select_functions`, (..., parameters).
            keys: The only permitted source of randomness, (...).

        Returns:
            Prompts whose tensors have the leading axes (...).
        """

    def draw_shifted(
        self, functions: Tensor, keys: Keys, shared: Keys, shift: str, value: float | None
    ) -> Prompts:
        """Draw one test prompt per function under a distribution shift.

        Args:
            functions: The result of `select_functions`, (samples, parameters).
            keys: One key per prompt, (samples,).
            shared: One key, (), for draws that all prompts share, such as a covariance.
            shift: A name in `shifts`, without its `=`.
            value: The number after the `=`, or None if the shift takes no value.

        Returns:
            Prompts whose tensors have the leading axis (samples,).

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def during(self, step: int) -> Self:
        """Return the curriculum stage at a training step.

        Args:
            step: The number of completed training steps.

        Returns:
            The task to draw that step's prompts from. The default is `self` (no curriculum).
        """
        return self

    @property
    def curriculum_end(self) -> int:
        """The first step from which `during` returns the final stage."""
        return 0

    @property
    def lengths(self) -> range:
        """The number of examples that precede each prediction."""
        return range(len(range(0, self.layout.length, self.layout.stride)))

    def with_max_examples(self, n: int) -> Self:
        """Return a task whose `lengths` reach `n`, for scoring beyond the training length.

        Args:
            n: The largest number of examples to score.

        Returns:
            A task whose prompts begin with this task's prompts, or `self` if it reaches `n`.

        Raises:
            ValueError: If the prompts cannot be extended, which is the default.
        """
        if n > self.lengths[-1]:
            cause = f"the prompts of {self.name} cannot be extended to {n} examples"
            raise ValueError(f"{cause}; use at most {self.lengths[-1]}")
        return self

    def lengths_under(self, shift: str) -> range:
        """Return the prompt lengths at which a distribution is defined.

        Args:
            shift: The distribution's name without its value, such as `prior` or `noise`.

        Returns:
            A subrange of `lengths`. The default is all of them.
        """
        return self.lengths

    def read(self, outputs: Tensor) -> Tensor:
        """Convert the model's outputs to predictions. The default returns them unchanged.

        Args:
            outputs: The model's outputs, (..., output positions, `layout.outputs`).

        Returns:
            Predictions with the shape of `Prompts.labels`, (..., prompt lengths, outputs).
        """
        return outputs

    def predict(
        self, model: Callable[[Tensor], Tensor], prompts: Prompts, lengths: Sequence[int]
    ) -> Tensor:
        """Run a model on test prompts.

        Args:
            model: Maps (samples, length, inputs) to (samples, output positions, `layout.outputs`).
            prompts: Test prompts with the leading axis (samples,).
            lengths: The values of `self.lengths` to predict at.

        Returns:
            Predictions, (samples, len(lengths), outputs).
        """
        return self.select(self.read(model(prompts.tokens)), lengths)

    def select(self, by_length: Tensor, lengths: Sequence[int]) -> Tensor:
        """Select some prompt lengths from a tensor that has all of them.

        Args:
            by_length: Predictions or targets, (..., prompt lengths, outputs).
            lengths: The values of `self.lengths` to select.

        Returns:
            The selected entries, (..., len(lengths), outputs).

        Raises:
            ValueError: If a value of `lengths` is not in `self.lengths`.
        """
        indices = torch.tensor([self.lengths.index(n) for n in lengths], dtype=torch.long)
        return by_length[..., indices.to(by_length.device, non_blocking=True), :]

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss of each prediction. The default is the mean squared error.

        Args:
            predictions: (..., prompt lengths, outputs).
            targets: The labels in training and the targets in evaluation, with the same shape.

        Returns:
            The losses, (..., prompt lengths).
        """
        return (predictions - targets).square().mean(-1)

    @property
    def has_accuracy(self) -> bool:
        """Whether the task defines `is_correct`."""
        return type(self).is_correct is not Task.is_correct

    def is_correct(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Decide whether each prediction is correct. Override it to enable the `accuracy` metric.

        Args:
            predictions: (..., prompt lengths, outputs).
            targets: The targets, with the same shape.

        Returns:
            A boolean tensor, (..., prompt lengths).

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def normaliser(self, shift: str, value: float | None) -> float:
        """Return the divisor of the risks on a distribution.

        Args:
            shift: The distribution's name without its value, such as `prior` or `noise`.
            value: The number after the `=`, or None if the distribution has no value.

        Returns:
            A positive number. The default is 1.
        """
        return 1.0

    def explain(self, members: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
        """Compute each pool member's log-likelihood and prediction on each prompt.

        Override it to enable the `memorization` baseline.

        Args:
            members: A chunk of the pool, (members, parameters).
            prompts: Test prompts with the leading axis (samples,).

        Returns:
            The log-likelihoods of the preceding examples, (samples, prompt lengths, members), and
            the predictions, (samples, prompt lengths, members, outputs), whose first two axes may
            have size 1.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError
