"""Locates where a series crosses 1/2, with the error of interpolating between grid points."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from orchestrator.analysis.methods import REGIME_THRESHOLD, Z_90
from orchestrator.analysis.series import Point, Series
from orchestrator.analysis.statuses import get_side, split_by_side

FLATNESS_EXPONENT, SKEWNESS_FACTOR = 2.2, 10.0
HIDDEN_CURVATURE = 0.14 / math.log(2) ** 2
"""Half of the position's second derivative that a bracket can hide, here 0.14 per squared octave.

All three were chosen on the first half of the shapes of `benchmarks/calibration.py`.
"""


@dataclass(frozen=True)
class Crossing:
    """All values are on the scale of x, the log of the axis."""

    status: str
    point: float = math.nan
    low: float = math.nan
    high: float = math.nan
    noise_margin: float = math.nan
    """The half-width of the 90% interval without the interpolation error."""
    interpolation_errors: tuple[float, float] = (math.nan, math.nan)
    """How far the true crossing may be below and above `point`."""
    bracket: tuple[float, float] = (math.nan, math.nan)

    @staticmethod
    def from_errors(
        point: float,
        noise_margin: float,
        interpolation_errors: tuple[float, float],
        bracket: tuple[float, float] = (math.nan, math.nan),
    ) -> "Crossing":
        """Add the errors in quadrature. A NaN `noise_margin` gives no interval."""
        below, above = (math.hypot(noise_margin, error) for error in interpolation_errors)
        bounds = point - below, point + above
        return Crossing("ok", point, *bounds, noise_margin, interpolation_errors, bracket)

    def widen(self, ratio: float) -> "Crossing":
        """Return the crossing with `high` / `low` of at least `ratio`, less a rounding error."""
        padding = (math.log(ratio) - 1e-9 - (self.high - self.low)) / 2
        if self.status != "ok" or not padding > 0:
            return self
        return replace(self, low=self.low - padding, high=self.high + padding)

    def to_row(self) -> dict[str, Any]:
        values = map(exponentiate, (self.point, self.low, self.high))
        return dict(zip(("point", "low", "high"), values, strict=True), status=self.status)


def exponentiate(x: float) -> float | None:
    """Return exp(x) to 12 digits, so that a grid value is 64, not 63.99999999999998, or None."""
    return None if math.isnan(x) else float(f"{math.exp(min(x, 700)):.12g}")


def _find_brackets(
    points: Sequence[Point], direction: int, level: float = 0.5
) -> list[tuple[Point, Point]]:
    """Return the neighbours between which the isotonic regression of `points` crosses `level`.

    They are at the minimum of the cumulative offsets from `level`. There are several pairs only if
    the minimum is tied, and none if it is at an end.
    """
    offsets = [direction * (min(1.0, max(0.0, point.position)) - level) for point in points]
    sums = [0.0, *itertools.accumulate(offsets)]
    minimum = min(sums)
    indices = (i for i in range(1, len(points)) if sums[i] == minimum)
    return [(points[i - 1], points[i]) for i in indices if offsets[i - 1] < offsets[i]]


def _interpolate_x(left: Point, right: Point) -> float:
    return left.x + (right.x - left.x) * (0.5 - left.position) / (right.position - left.position)


def _compute_logit(position: float) -> float:
    return -math.log(1 / min(0.99, max(0.01, position)) - 1)


@dataclass(frozen=True)
class Shape:
    """The shape of a series that crosses 1/2, from which interpolation errors are estimated."""

    series: Series
    direction: int

    def _find_level(self, level: float) -> float:
        """Return the x at position `level`, interpolated in log-odds, or NaN."""
        if not (brackets := _find_brackets(self.series.points, self.direction, level)):
            return math.nan
        left, right = brackets[0]
        start, target, end = map(_compute_logit, (left.position, level, right.position))
        return left.x + (right.x - left.x) * (target - start) / (end - start)

    @property
    def width(self) -> float:
        """The distance in x between the positions 1/4 and 3/4."""
        return abs(self._find_level(1 - REGIME_THRESHOLD) - self._find_level(REGIME_THRESHOLD))

    @cached_property
    def skewness(self) -> float:
        """From -1 to 1; positive if the tail at large x is longer. 0 if a tail is off the grid."""
        start, middle, end = map(self._find_level, (0.1, 0.5, 0.9)[:: self.direction])
        return (start + end - 2 * middle) / (end - start) if start < end else 0.0

    @cached_property
    def _step_noise(self) -> float:
        """The noise in a difference of neighbouring positions, from those of the wrong sign."""
        steps = (b.position - a.position for a, b in itertools.pairwise(self.series.points))
        reversals = [step for step in steps if step * self.direction < 0]
        return math.hypot(*reversals) / math.sqrt(len(reversals) or 1)

    def compute_flatness(self, start: float, end: float, rise: float) -> float:
        """Return 0 if the position moves by `rise` from `start` to `end`, and 1 if it is flat."""
        change = self.series.interpolate_position(end) - self.series.interpolate_position(start)
        slope_ratio = (self.direction * change - Z_90 * self._step_noise) / rise
        return float((1 - math.sqrt(min(1.0, max(0.0, slope_ratio)))) ** FLATNESS_EXPONENT)


def locate_crossing(series: Series, shape: Shape) -> Crossing | None:
    """Return one replicate's crossing, interpolated linearly, or None if it does not cross.

    `shape` is that of the replicates' mean. If it is flat beyond the bracket, the curve may be a
    step anywhere in the bracket. If it is skewed, the crossing is nearer to its shorter tail. If
    it is shallow, a slight bend inside the bracket moves the crossing far.
    """
    if not (brackets := _find_brackets(series.points, shape.direction)):
        return None
    point = (_interpolate_x(*brackets[0]) + _interpolate_x(*brackets[-1])) / 2
    left, right = brackets[0][0], brackets[-1][1]
    width, rise = right.x - left.x, abs(right.position - left.position)
    below, above = point - left.x, right.x - point
    before = shape.compute_flatness(left.x - width, left.x, rise)
    after = shape.compute_flatness(right.x, right.x + width, rise)
    skew = SKEWNESS_FACTOR * shape.skewness * rise / width
    minimum = HIDDEN_CURVATURE * width / rise
    errors = (
        below * min(1.0, max(minimum * above, after + max(0.0, skew * above))),
        above * min(1.0, max(minimum * below, before + max(0.0, -skew * below))),
    )
    standard_error = min(width, math.hypot(above * left.error, below * right.error) / rise)
    return Crossing.from_errors(point, Z_90 * standard_error, errors, (left.x, right.x))


def list_crossings(series: Series) -> list[float]:
    """Return the x of each crossing of a series that crosses and returns."""
    crossings = []
    for before, after in itertools.pairwise(split_by_side(series)):
        segment = [point for point in series.points if before[-1].x <= point.x <= after[0].x]
        crossings.append(_interpolate_x(*_find_brackets(segment, get_side(after[0]))[0]))
    return crossings
