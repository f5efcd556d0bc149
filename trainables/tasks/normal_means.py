"""The normal-means problem of Ottlik et al."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from trainables.keys import Keys
from trainables.settings import Positive, Settings, Size
from trainables.tasks.base import Layout, Prompts, Task


class NoiseChoice(Settings):
    """Noise levels, of which each prompt draws one. The level is not an input of the model."""

    choice: Annotated[
        tuple[Positive, ...], Field(min_length=1), AfterValidator(lambda v: tuple(sorted(set(v))))
    ]


def _parse_noise(raw_value: Any) -> float | NoiseChoice:
    is_choice = isinstance(raw_value, dict | NoiseChoice)
    noise = NoiseChoice.parse(raw_value if is_choice else {"choice": [raw_value]})
    return noise if len(noise.choice) > 1 else noise.choice[0]


@dataclass(frozen=True)
class MeansPrompts(Prompts):
    noise: Tensor
    """(..., 1, 1): each prompt's standard deviation."""

    @property
    def x(self) -> Tensor:
        """The observation, with the shape of a prediction: (..., 1, n)."""
        return self.tokens.mT


class NormalMeans(Task):
    """Estimate mu ~ N(0, I_n) from one x ~ N(mu, noise^2 I_n), given as n scalar tokens.

    Risk is per coordinate, so at noise 1 it is 0.5 for shrinkage and 1 for predicting 0.
    On `noise=` distributions it is divided by that noise's variance.
    """

    between = ("memorization", "shrinkage")
    method = "risk_midpoint"
    defaults = {"model": "encoder", "lr": 1e-3, "batch_size": 4, "epochs": 100_000}
    samples = 512
    shifts = ("noise=",)
    needs_causal_model = False
    predicts_its_function = True

    n: Size = 64
    noise: Annotated[Any, AfterValidator(_parse_noise)] = 1.0

    @property
    def noise_levels(self) -> tuple[float, ...]:
        return self.noise.choice if isinstance(self.noise, NoiseChoice) else (self.noise,)

    @property
    def layout(self) -> Layout:
        return Layout(length=self.n, inputs=1, outputs=1)

    @property
    def lengths(self) -> range:
        return range(1, 2)

    def draw_functions(self, keys: Keys) -> Tensor:
        return keys.normal(self.n)

    def draw_prompts(self, functions: Tensor, keys: Keys) -> MeansPrompts:
        return self._add_noise(functions, keys, self.noise_levels)

    def draw_shifted(
        self, functions: Tensor, keys: Keys, shared: Keys, shift: str, value: float | None
    ) -> MeansPrompts:
        assert value is not None
        return self._add_noise(functions, keys, (value,))

    def _add_noise(self, functions: Tensor, keys: Keys, levels: tuple[float, ...]) -> MeansPrompts:
        means = functions[..., None, :]
        noise = torch.full_like(means[..., :1], levels[0])
        if len(levels) > 1:
            indices = keys.fork("noise level").integers(len(levels), 1, 1)
            for index, level in enumerate(levels):  # A lookup table would need a copy to the GPU.
                noise.masked_fill_(indices == index, level)
        x = means + noise * keys.normal(1, self.n)
        return MeansPrompts(functions, tokens=x.mT, labels=means, targets=means, noise=noise)

    def read(self, outputs: Tensor) -> Tensor:
        return outputs.mT

    def normaliser(self, shift: str, value: float | None) -> float:
        return 1.0 if value is None else value**2

    def explain(self, members: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
        means = members.double()
        squared_errors = torch.cdist(prompts.tokens[..., 0].double(), means).square_()[:, None]
        log_densities = [self.compute_log_density(squared_errors, s**2) for s in self.noise_levels]
        return functools.reduce(torch.logaddexp, log_densities), means[None, None]

    def compute_log_density(self, squared_norm: Tensor, variance: float) -> Tensor:
        """Return the log-density of N(0, variance I_n), up to an additive constant."""
        return -(squared_norm / variance + self.n * math.log(variance)) / 2
