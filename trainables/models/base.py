"""The model interface: a stateless forward pass that is batched over the runs of a pack."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from trainables.component import Component
from trainables.keys import Keys
from trainables.models.transformers_adapter import TransformersModel
from trainables.ops.backend import get_backend
from trainables.ops.substitution import SubstitutionBackend
from trainables.settings import Number, SettingError, Size, format_choices
from trainables.tasks.base import Layout, Task

__all__ = ["Depth", "Model", "Shapes", "Weights"]

Shapes = dict[str, tuple[int, ...]]
Weights = Mapping[str, Tensor]
Depth = Annotated[int, Field(ge=1, le=1024), Number]


class Model(Component):
    """The settings of a model family. Weights are arguments, with a leading run axis.

    A subclass defines `shapes`, `initial_weights` and `forward`. Its fields are grid keys: `m` is
    the width, `l` the number of layers and `h` the number of attention heads.
    """

    kind = "model"

    causal: ClassVar[bool] = True
    """Whether the output at a position is independent of later tokens."""
    packs: ClassVar[bool] = True
    """Whether several runs train faster as one batch than sequentially."""

    m: Size
    l: Depth
    h: Size = 1
    dropout: Annotated[float, Field(ge=0, lt=1), Number] = 0.0

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.m % self.h:
            divisors = format_choices(h for h in range(1, self.m + 1) if self.m % h == 0)
            raise SettingError(("h",), f"{self.h} heads do not divide m = {self.m}; use {divisors}")
        return self

    @property
    def accepts_longer_prompts(self) -> bool:
        """Whether `forward` is defined for more tokens than the `layout.length` of training."""
        return False

    def is_vectorized(self, layout: Layout, on_gpu: bool = False) -> bool:
        """Return whether each operation of a training step processes all runs of a pack."""
        return True

    def check_fit(self, task: Task) -> None:
        """Validate that this model can be trained on a task.

        Args:
            task: The cell's task.

        Raises:
            ValueError: If `task` needs a causal model and this model is not causal.
        """
        if task.needs_causal_model and not self.causal:
            raise self.not_causal()

    def not_causal(self) -> ValueError:
        """Return the error that `check_fit` raises for a non-causal model."""
        cause = f"{self.name} is not causal, so it could read this task's labels from later tokens"
        return ValueError(f"{cause}; use a causal model such as gpt2")

    @abstractmethod
    def shapes(self, layout: Layout) -> Shapes:
        """Return the shape of each trainable parameter.

        Args:
            layout: The task's input and output sizes.

        Returns:
            A mapping from parameter name to shape, without the run axis.
        """

    @abstractmethod
    def initial_weights(self, layout: Layout, keys: Keys) -> Weights:
        """Draw the initial weights of each run.

        Args:
            layout: The task's input and output sizes.
            keys: One key per run, (runs,). It is the only permitted source of randomness.

        Returns:
            A tensor of shape (runs, *shape) for each entry of `shapes`, on the device of `keys`.
        """

    @abstractmethod
    def forward(
        self, weights: Weights, tokens: Tensor, layout: Layout, keys: Keys | None
    ) -> Tensor:
        """Compute the outputs of every run. A run's outputs must not depend on other runs.

        Args:
            weights: A tensor of shape (runs, *shape) for each entry of `shapes`.
            tokens: (runs, batch, length, inputs). `length` may be less than `layout.length`, and
                more if `accepts_longer_prompts`.
            layout: The task's input and output sizes.
            keys: The keys of the dropout masks, (runs,), or None to disable dropout.

        Returns:
            The outputs at positions 0, `layout.stride`, ..., with shape
            (runs, batch, output positions, outputs). If `layout.reads_last_output_only`, the
            earlier positions may be omitted.
        """

    def forward_substituted(
        self, weights: Weights, tokens: Tensor, substitutes: Tensor, layout: Layout
    ) -> Tensor:
        """Compute each position's output with that token alone replaced, in one pass.

        The default is correct if only the attention of `trainables.ops` mixes tokens. Scoring
        compares the result with `forward`, and runs one pass per position if they differ.

        Args:
            weights: As in `forward`.
            tokens: As in `forward`.
            substitutes: The replacement of each token, with the shape of `tokens`.
            layout: The task's input and output sizes.

        Returns:
            Outputs with the shape of those of `forward`.
        """
        backend, both = get_backend(tokens.device.type), torch.cat([tokens, substitutes], 1)
        with SubstitutionBackend(
            backend.name, backend.device_type, stride=layout.stride
        ).activate():
            return self.forward(weights, both, layout, None).chunk(2, 1)[1]

    def to_transformers(self, layout: Layout, weights: Weights) -> TransformersModel:
        """Convert one run to a transformers model with the same outputs, for `iclsweep export`.

        Args:
            layout: The task's input and output sizes.
            weights: The weights of one run, without the run axis.

        Returns:
            A transformers backbone with a linear read-in and read-out.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(f"model {self.name} does not implement to_transformers")

    def n_parameters(self, layout: Layout) -> int:
        """Return the number of trainable scalars in one run."""
        return sum(map(math.prod, self.shapes(layout).values()))

    def flops(self, layout: Layout) -> int:
        """Estimate the floating-point operations of one prompt's forward and backward pass."""
        return 6 * self.l * layout.length * self.m * (12 * self.m + 2 * layout.length)

    def activations(self, layout: Layout) -> int:
        """Estimate the number of floats that one prompt saves for the backward pass."""
        return 24 * self.l * layout.length * self.m
