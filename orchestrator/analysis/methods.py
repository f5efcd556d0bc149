"""Computes a model's position between two estimators: 0 at the first, 1 at the second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

Z_THRESHOLD = 3.0
"""The significance threshold, in standard errors."""
Z_90 = 1.645
"""The half-width of a normal 90% interval, in standard errors."""
REGIME_THRESHOLD = 0.25
"""The maximum distance from an estimator's position (0 or 1) for a model to be near it."""
RELATIVE_RISK_MARGIN, ABSOLUTE_RISK_MARGIN = 0.2, 0.01
"""A model's allowed excess risk over an estimator. The absolute margin covers a risk of 0."""
MIN_GAIN_FRACTION = 0.5
"""The fraction of an estimator's gain from the prompt that a model must have too."""


class Comparison(NamedTuple):
    """Block means, each (cells, blocks), of the model and two estimators on the same samples."""

    model_risk: Floats
    first_risk: Floats
    second_risk: Floats
    model_to_first: Floats
    model_to_second: Floats
    first_to_second: Floats
    no_context_risk: Floats
    """The second estimator's risk with no examples in the prompt. NaN if that was not scored."""


def compute_standard_error(blocks: Floats) -> Floats:
    count = blocks.shape[-1]  # `std` has twice the overhead, on arrays of one curve.
    deviations = blocks - blocks.sum(-1, keepdims=True) / count
    return np.asarray(np.sqrt(np.vecdot(deviations, deviations) / (count * (count - 1))))


@dataclass(frozen=True)
class Position:
    """A ratio of means for each cell. NaN where the estimators do not differ significantly."""

    value: Floats
    error: Floats

    @staticmethod
    def from_ratio(distance: Floats, gap: Floats) -> "Position":
        mean_gap = gap.mean(-1)
        is_significant = abs(mean_gap) > Z_THRESHOLD * compute_standard_error(gap)
        mean_gap = np.where(is_significant, mean_gap, np.nan)
        value = distance.mean(-1) / mean_gap
        noise = (distance - value[:, None] * gap) / mean_gap[:, None]
        return Position(value, compute_standard_error(noise))


def compute_risk_position(c: Comparison) -> Position:
    return Position.from_ratio(c.model_risk - c.first_risk, c.second_risk - c.first_risk)


def compute_prediction_position(c: Comparison) -> Position:
    """Return 1 - w, for the least-squares w in model = w * first + (1 - w) * second."""
    projection = (c.model_to_first - c.model_to_second + c.first_to_second) / 2
    return Position.from_ratio(projection, c.first_to_second)


def is_significantly_positive(blocks: Floats) -> NDArray[np.bool_]:
    return np.asarray(blocks.mean(-1) > Z_THRESHOLD * compute_standard_error(blocks))


def compute_upper_bound(blocks: Floats) -> Floats:
    """Return the upper end of the mean's 90% interval, which fewer samples tend to raise."""
    return np.asarray(blocks.mean(-1) + Z_90 * compute_standard_error(blocks))


def compute_gain_fraction(risk: Floats, reference_risk: Floats, no_context_risk: Floats) -> Floats:
    """Return a lower bound on the fraction of the reference's gain that `risk` has, or NaN.

    The gain is what the reference learns from the prompt: `no_context_risk` less its own.
    """
    gain = (no_context_risk - reference_risk).mean(-1)
    if np.isnan(gain).all():
        return np.asarray(gain)
    return 1 - compute_upper_bound(risk - reference_risk) / np.where(gain > 0, gain, np.nan)


def exceeds_risk_margin(
    risk: Floats, reference_risk: Floats, no_context_risk: Floats
) -> NDArray[np.bool_]:
    """Return whether `risk` may exceed the reference's by the margins, or by half of its gain.

    A model must be shown to be within them, so that few samples do not favour it. If the gain is
    small, a model that ignores the prompt is within the margins, whatever its constant prediction.
    """
    margin = RELATIVE_RISK_MARGIN * reference_risk + ABSOLUTE_RISK_MARGIN
    gain_fraction = compute_gain_fraction(risk, reference_risk, no_context_risk)
    is_worse = compute_upper_bound(risk - reference_risk - margin) > 0
    return is_worse | (gain_fraction < MIN_GAIN_FRACTION)


def measure_generalisation(risk: Floats, reference_risk: Floats, no_context_risk: Floats) -> Floats:
    """Return the gain fraction, from risks on fresh functions.

    Without `no_context_risk` it is 1 for a model within the margins, and otherwise unknown: NaN.
    """
    fraction = compute_gain_fraction(risk, reference_risk, no_context_risk)
    is_scored = ~np.isnan(risk).any(-1)
    is_matched = is_scored & ~exceeds_risk_margin(risk, reference_risk, no_context_risk)
    return np.where(np.isnan(fraction) & is_matched, 1.0, fraction)


def find_unlearned(comparison: Comparison, by_risk: Comparison) -> NDArray[np.bool_]:
    """Return whether the model is worse than both estimators in `by_risk`, and resembles neither.

    Where both estimators have a risk of about 0, a small excess is not a failure to learn.
    """
    risks = np.stack([by_risk.first_risk, by_risk.second_risk])
    is_worse = exceeds_risk_margin(by_risk.model_risk, risks, by_risk.no_context_risk).all(0)
    nearest = np.minimum(comparison.model_to_first.mean(-1), comparison.model_to_second.mean(-1))
    is_similar = nearest < REGIME_THRESHOLD**2 * comparison.first_to_second.mean(-1)
    return np.asarray(is_worse & ~is_similar)


def get_expected_direction(axis: str, is_first_better: bool = True) -> bool | None:
    """Return whether the position should rise along `axis`, or None if that is not known.

    Capacity moves a model towards the estimator with the lower `train` risk, and diversity away.
    """
    if axis in ("k", "prompts"):
        return is_first_better
    return not is_first_better if axis in ("m", "l", "h", "epochs", "batch_size") else None


class Method(NamedTuple):
    distribution: str
    compute_position: Callable[[Comparison], Position]


METHODS = {
    "risk_midpoint": Method("train", compute_risk_position),
    "mixture_weight": Method("train", compute_prediction_position),
    "crossover": Method("prior", compute_prediction_position),
}
