"""The base class of the regression tasks of Garg et al., with prompts x1, f(x1), x2, f(x2), ..."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import PrivateAttr, model_validator
from torch import Tensor
from torch.nn.functional import pad

from trainables.keys import Keys
from trainables.settings import (
    ADDED_LATER,
    AnyCase,
    NonNegative,
    Positive,
    SettingError,
    Settings,
    Size,
)
from trainables.tasks import input_shifts
from trainables.tasks.base import (
    Layout,
    Prompts,
    SinglePredictionLayout,
    SupportsSubstitution,
    Task,
)
from trainables.tasks.curriculum import Curriculum, Ramp

__all__ = ["Regression", "RegressionPrompts"]

_NOISE_FLOOR = 1e-5
"""Above a label's fp32 rounding error, and far below the difference between two functions."""
_SUBSTITUTION_COST = 3
"""The time of a pass with substitutes, relative to an ordinary pass over the same length."""


@dataclass(frozen=True)
class RegressionPrompts(Prompts):
    x: Tensor
    """(..., points, d): the inputs of the examples."""
    queries: Tensor
    """(..., points, d): query n follows the first n examples. It is x[n] unless shifted."""

    @property
    def y(self) -> Tensor:
        """The labels of the examples, (..., points)."""
        return self.labels[..., 0]


class _QueryOnlyPrompts(RegressionPrompts):
    @property
    def y(self) -> Tensor:
        """The labels of the examples, and 0 for the query. `labels` has only the query's."""
        return self.tokens[..., -1]


_PromptFormat = Annotated[Literal["interleaved", "separate_channels", "query_only"], AnyCase]


class _DefaultInputs(Settings):
    """The settings on which the defaults of others depend."""

    d: Size
    prompt_format: _PromptFormat


class Regression(Task):
    """Predict f(x) from the preceding examples, whose labels may be noisy.

    A subclass defines `between`, `draw_functions`, `evaluate` and `scaled`.
    """

    defaults = {"model": "gpt2", "lr": 1e-4, "batch_size": 64, "epochs": 500_000}
    shifts = (*input_shifts.SHIFTS, "scale_w=", "noise=", "noisy")
    training_only = ("curriculum",)
    points_per_dimension: ClassVar[int] = 2
    """Sets the default `points`, `points_per_dimension * d + 1`, and the default curriculum."""

    d: Size = 20
    points: Size
    noise: NonNegative = 0.0
    curriculum: Curriculum | Literal[False]
    prompt_format: Annotated[_PromptFormat, ADDED_LATER] = "interleaved"
    input_distribution: Annotated[Literal["normal", "uniform"], AnyCase, ADDED_LATER] = "normal"
    input_scale: Annotated[Positive, ADDED_LATER] = 1.0
    """Each input coordinate is this multiple of N(0, 1), or of U(-1, 1)."""

    _hidden_dimensions: int = PrivateAttr(0)

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        ratio = cls.points_per_dimension
        inputs = _DefaultInputs.parse(
            {k: values.get(k, cls.model_fields[k].default) for k in _DefaultInputs.model_fields}
        )
        is_query_only = inputs.prompt_format == "query_only"
        # Off by default with `prompts`: each stage would add distinct prompts to the fixed pool.
        option = values.get("curriculum", values.get("prompts") is None and not is_query_only)
        if not isinstance(option, bool | dict):
            cause = f"should be true, false or a mapping, got {option!r}"
            raise SettingError(("curriculum",), cause)
        if is_query_only and option is not False:
            cause = "prompt_format query_only has one prompt length, and so no curriculum"
            raise SettingError(("curriculum",), f"{cause}; use false")
        default = Curriculum(dims=Ramp(start=5, inc=1), points=Ramp(start=5 * ratio + 1, inc=ratio))
        overrides = option if isinstance(option, dict) else {}
        curriculum = False if option is False else default.with_overrides(overrides)
        return {"points": ratio * inputs.d + 1, **values, "curriculum": curriculum}

    def model_post_init(self, context: Any) -> None:
        ramps = self.curriculum
        if ramps and ramps.dims.start >= self.d and ramps.points.start >= self.points:
            vars(self)["curriculum"] = False  # A no-op curriculum gets the run id of `false`.

    @abstractmethod
    def evaluate(self, functions: Tensor, x: Tensor) -> Tensor:
        """Evaluate functions at inputs. The leading axes of the two arguments broadcast.

        Args:
            functions: The functions' parameters, (..., parameters).
            x: The inputs, (..., points, d).

        Returns:
            The noiseless values, (..., points).
        """

    @abstractmethod
    def scaled(self, functions: Tensor, factor: float) -> Tensor:
        """Scale the values of functions, for the `scale_w` shift.

        Args:
            functions: The parameters of f, (..., parameters).
            factor: The multiplier.

        Returns:
            The parameters of `factor * f`, (..., parameters).
        """

    @property
    def floats_per_point(self) -> int:
        """The number of temporary floats that `evaluate` allocates per function and point."""
        return 1

    @property
    def input_variance(self) -> float:
        """The variance of an input coordinate."""
        return self.input_scale**2 / (3 if self.input_distribution == "uniform" else 1)

    @property
    def input_kurtosis(self) -> float:
        return 1.8 if self.input_distribution == "uniform" else 3.0

    @property
    def weight_variance(self) -> float:
        """The factor by which the task's settings scale the variance of f(x), at unit inputs."""
        return 1.0

    @property
    def is_query_only(self) -> bool:
        return self.prompt_format == "query_only"

    @property
    def needs_causal_model(self) -> bool:  # type: ignore[override]
        return not self.is_query_only

    @property
    def layout(self) -> Layout:
        inputs = self.d if self.prompt_format == "interleaved" else self.d + 1
        if self.is_query_only:  # The stride skips the outputs between the first and the query's.
            return SinglePredictionLayout(
                self.points, inputs, outputs=1, stride=max(1, self.points - 1)
            )
        return Layout(2 * self.points, inputs, outputs=1, stride=2)

    @property
    def lengths(self) -> range:
        return range(self.points - 1, self.points) if self.is_query_only else super().lengths

    def read(self, outputs: Tensor) -> Tensor:
        return outputs[..., -1:, :] if self.is_query_only else outputs

    def with_max_examples(self, n: int) -> Self:
        if n < self.points or self.is_query_only:
            return super().with_max_examples(n)
        return self.model_copy(update={"points": n + 1})

    @property
    def visible_dimensions(self) -> int:
        """The number of leading input coordinates that the curriculum stage does not set to 0."""
        return self.d - self._hidden_dimensions

    def during(self, step: int) -> Self:
        if not self.curriculum:
            return self
        points = self.curriculum.points.get_value(step, self.points)
        stage = self.model_copy(update={"points": points})
        stage._hidden_dimensions = self.d - self.curriculum.dims.get_value(step, self.d)
        return stage

    @property
    def curriculum_end(self) -> int:
        return self.curriculum.get_end_step(self.d, self.points) if self.curriculum else 0

    def lengths_under(self, shift: str) -> range:
        if shift == "orthogonal_query":
            return range(self.lengths.start, min(self.lengths.stop, self.d))
        return range(max(self.lengths.start, int(shift == "repeated_query")), self.lengths.stop)

    def normaliser(self, shift: str, value: float | None) -> float:
        return self.d * self.input_variance * self.weight_variance

    def tokens(self, x: Tensor, y: Tensor) -> Tensor:
        """Arrange inputs and labels as the model's tokens, in the task's `prompt_format`.

        Args:
            x: The inputs, (..., points, d).
            y: The labels, (..., points).

        Returns:
            The tokens x1, y1, x2, y2, ..., with shape (..., 2 * points, inputs). For `query_only`
            they are (x1, y1), (x2, y2), ..., (query, 0), with shape (..., points, d + 1).
        """
        if self.is_query_only:
            return torch.cat([x, pad(y[..., :-1], (0, 1))[..., None]], -1)
        if self.prompt_format == "separate_channels":
            x = pad(x, (1, 0))
        return torch.stack([x, pad(y[..., None], (0, x.shape[-1] - 1))], dim=-2).flatten(-3, -2)

    def draw_prompts(self, functions: Tensor, keys: Keys) -> RegressionPrompts:
        x = self._draw_inputs(keys)
        return self._build_prompts(functions, x, x, self.noise, keys)

    def draw_shifted(
        self, functions: Tensor, keys: Keys, shared: Keys, shift: str, value: float | None
    ) -> RegressionPrompts:
        x = queries = self._draw_inputs(keys)
        noise, amount = self.noise, 1.0 if value is None else value
        if shift == "scale_w":
            functions = self.scaled(functions, amount)
        elif shift in ("noise", "noisy"):
            noise = amount if shift == "noise" else math.sqrt(self.d / 20)
        else:
            apply_shift = input_shifts.SHIFTS[shift if value is None else f"{shift}="]
            x, queries = apply_shift(x, keys.fork("shift"), shared, amount)
        return self._build_prompts(functions, x, queries, noise, keys)

    def _draw_inputs(self, keys: Keys) -> Tensor:
        if self.input_distribution == "uniform":
            x = keys.fork("x").uniform(self.points, self.d).mul_(2).sub_(1)
        else:
            x = keys.fork("x").normal(self.points, self.d)
        if self.input_scale != 1:
            x.mul_(self.input_scale)
        x[..., self.visible_dimensions :].zero_()
        return x

    def _build_prompts(
        self, functions: Tensor, x: Tensor, queries: Tensor, noise: float, keys: Keys
    ) -> RegressionPrompts:
        y = targets = self.evaluate(functions, x)
        if noise:
            y = y + noise * keys.fork("noise").normal(self.points)
        if queries is not x:
            targets = self.evaluate(functions, queries)
        labels, targets = y[..., None], targets[..., None]
        if not self.is_query_only:
            return RegressionPrompts(functions, self.tokens(x, y), labels, targets, x, queries)
        inputs = x if queries is x else torch.cat([x[..., :-1, :], queries[..., -1:, :]], -2)
        labels, targets = self.read(labels), self.read(targets)
        return _QueryOnlyPrompts(functions, self.tokens(inputs, y), labels, targets, x, queries)

    def predict(
        self, model: Callable[[Tensor], Tensor], prompts: Prompts, lengths: Sequence[int]
    ) -> Tensor:
        assert isinstance(prompts, RegressionPrompts)
        if prompts.queries is prompts.x or self.is_query_only:
            return super().predict(model, prompts, lengths)
        tokens, queries = prompts.tokens, self.tokens(prompts.queries, prompts.y)
        if isinstance(model, SupportsSubstitution) and sum(lengths) > _SUBSTITUTION_COST * max(
            lengths
        ):
            end = 2 * max(lengths) + 1
            if (outputs := model.apply_substituted(tokens[:, :end], queries[:, :end])) is not None:
                return self.select(outputs, lengths)
        prefixes = (torch.cat([tokens[:, : 2 * n], queries[:, 2 * n, None]], 1) for n in lengths)
        return torch.stack([model(prefix)[:, -1] for prefix in prefixes], dim=1)

    def explain(self, members: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
        assert isinstance(prompts, RegressionPrompts)
        outputs = self._evaluate_members(members, prompts.x)
        squared_errors = torch.empty_like(outputs)
        squared_errors[:, 0] = 0
        torch.sub(outputs[:, :-1], prompts.y[:, :-1, None].double(), out=squared_errors[:, 1:])
        for previous, current in itertools.pairwise(squared_errors.unbind(1)):
            torch.addcmul(previous, current, current, out=current)  # `cumsum` is not vectorised.
        # At noise 0, the floor puts all posterior weight on the members with the smallest error.
        variance = max(self.noise, _NOISE_FLOOR) ** 2
        log_likelihoods = squared_errors.div_(-2 * variance)
        if prompts.queries is not prompts.x:
            outputs = self._evaluate_members(members, prompts.queries)
        first = self.lengths.start
        return log_likelihoods[:, first:], outputs[:, first:, :, None]

    def _evaluate_members(self, members: Tensor, x: Tensor) -> Tensor:
        """Return the value of every member at every point, (samples, points, members)."""
        points = x.flatten(0, 1)
        size = max(1, 2**22 // (len(points) * self.floats_per_point))
        values = points.new_empty(len(points), len(members), dtype=torch.float64)
        for functions, columns in zip(members.split(size), values.split(size, 1), strict=True):
            columns.copy_(self.evaluate(functions, points).T)
        return values.unflatten(0, x.shape[:2])
