"""Classification of Gaussian classes that occur in bursts (Chan et al.; Reddy)."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from trainables.keys import Keys
from trainables.settings import Number, SettingError, Size
from trainables.tasks.base import Layout, Prompts, SinglePredictionLayout
from trainables.tasks.classification import Classification, encode_one_hot
from trainables.tasks.pool import Pool

_NOISE_FLOOR = 1e-5
"""Above an item's fp32 rounding error, and far below the distance between two classes."""


@dataclass(frozen=True)
class BurstyPrompts(Prompts):
    @property
    def items(self) -> Tensor:
        """(..., examples + 1, d): the items of the examples, then the query."""
        return self.tokens[..., ::2, : -self.labels.shape[-1]]

    @property
    def example_labels(self) -> Tensor:
        """(..., examples, labels), one-hot."""
        return self.tokens[..., 1::2, -self.labels.shape[-1] :]


class BurstyClassification(Classification):
    """Predict the label of a query item, which follows `examples` pairs of an item and its label.

    A pool member is a class: a mean mu ~ N(0, I/d), then a uniform label. An item of the class is
    (mu + noise * eta) / sqrt(1 + noise^2), with eta ~ N(0, I/d). A prompt's function is the class
    of each of its items, concatenated, with the query's last.
    """

    between = ("in_weights", "in_context")
    defaults = {"model": "gpt2", "lr": 1e-3, "batch_size": 128, "epochs": 100_000}
    pool_shifts = ("flipped_labels", "query_absent")
    shifts = (*pool_shifts, "two_classes")
    needs_causal_model = False

    d: Size = 63
    labels: Annotated[int, Field(ge=2, le=2**16), Number] = 32
    examples: Size = 8
    burstiness: Annotated[int, Field(ge=0), Number] = 2
    """The number of examples per class, the query's among them. At 0 all items are independent."""
    noise: Annotated[float, Field(ge=0, le=1e3), Number] = 0.1
    zipf_exponent: Annotated[float, Field(ge=0, le=16), Number] = 0.0

    @model_validator(mode="after")
    def _validate_burstiness(self) -> Self:
        if self.burstiness and self.examples % self.burstiness:
            cause = f"{self.burstiness} does not divide examples = {self.examples}"
            raise SettingError(("burstiness",), f"{cause}; use a divisor, or 0")
        return self

    @property
    def layout(self) -> Layout:
        length = 2 * self.examples + 1
        return SinglePredictionLayout(
            length, inputs=self.d + self.labels, outputs=self.labels, stride=length - 1
        )

    @property
    def lengths(self) -> range:
        return range(self.examples, self.examples + 1)

    @property
    def noise_variance(self) -> float:
        """The square of `noise`, kept above 0 for likelihoods."""
        return max(self.noise, _NOISE_FLOOR) ** 2

    def read(self, outputs: Tensor) -> Tensor:
        return super().read(outputs[..., -1:, :])

    def draw_functions(self, keys: Keys) -> Tensor:
        means = keys.fork("mean").normal(self.d) / math.sqrt(self.d)
        return torch.cat([means, keys.fork("label").integers(self.labels, 1).float()], -1)

    def select_functions(self, pool: Pool, keys: Keys, shift: str, value: float | None) -> Tensor:
        burst_sizes = {"flipped_labels": self.burstiness or 1, "two_classes": self.examples / 2}
        burst_size = math.ceil(burst_sizes.get(shift, self.burstiness))
        # Members are numbered from 0, the query's. A random permutation assigns them to examples.
        ranks = keys.fork("order").integers(2**62, self.examples).argsort(-1)
        slots = ranks // (burst_size or 1) + int(shift == "query_absent" or not burst_size)
        member_count = math.ceil(self.examples / (burst_size or 1)) + 1
        if shift == "query_absent":
            members = pool.draw_distinct_members(keys.fork("classes"), member_count)
        else:
            member_keys = keys.fork("classes").numbered(0, member_count)
            members = pool.draw_members(member_keys, self.zipf_exponent)
        classes = self.draw_functions(members)
        indices = pad(slots, (0, 1))[..., None].expand(*slots.shape[:-1], -1, self.d + 1)
        return classes.gather(-2, indices).flatten(-2)

    def draw_prompts(self, functions: Tensor, keys: Keys) -> BurstyPrompts:
        return self._build_prompts(functions, keys, label_offset=0)

    def draw_shifted(
        self, functions: Tensor, keys: Keys, shared: Keys, shift: str, value: float | None
    ) -> BurstyPrompts:
        return self._build_prompts(functions, keys, label_offset=int(shift == "flipped_labels"))

    def _build_prompts(self, functions: Tensor, keys: Keys, label_offset: int) -> BurstyPrompts:
        classes = functions.unflatten(-1, (-1, self.d + 1))
        deviations = keys.fork("noise").normal(self.examples + 1, self.d)
        items = classes[..., :-1].add(deviations, alpha=self.noise / math.sqrt(self.d))
        labels = encode_one_hot((classes[..., -1] + label_offset) % self.labels, self.labels)
        tokens = items.new_zeros(*items.shape[:-2], self.layout.length, self.layout.inputs)
        tokens[..., ::2, : self.d] = items / math.sqrt(1 + self.noise**2)
        tokens[..., 1::2, self.d :] = labels[..., :-1, :]
        return BurstyPrompts(functions, tokens, labels[..., -1:, :], labels[..., -1:, :])
