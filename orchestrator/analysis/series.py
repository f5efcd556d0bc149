"""A model's positions along an axis, for one replicate or averaged over several."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.analysis.methods import Z_THRESHOLD

MAX_STANDARD_ERROR = 0.5 / Z_THRESHOLD
"""Above this, even a position of exactly 0 or 1 is not significantly different from 1/2."""


class Point(NamedTuple):
    x: float
    """The log of the axis value."""
    position: float
    error: float
    """The standard error of `position` from the test samples. It excludes training noise."""
    predicted: float
    """The position by predictions, which differs from `position` only for a method by risk."""
    gain_fraction: float = math.nan
    """On the generalising estimator's side, the part of its gain on `prior` that the model has."""
    replicate_count: int = 1

    @property
    def is_significant(self) -> bool:
        return abs(self.position - 0.5) > Z_THRESHOLD * self.error


@dataclass
class Series:
    points: list[Point] = field(default_factory=list)
    """Sorted by x."""
    excluded: dict[float, str] = field(default_factory=dict)
    """For each x without a meaningful position, the status that gives the reason."""

    def append_point(self, point: Point, is_unlearned: bool = False) -> None:
        """Append `point`, or exclude its x. An unlearned model's position is arbitrary."""
        if is_unlearned:
            self.excluded[point.x] = "not_learned"
        elif math.isnan(point.position) or (
            point.error > MAX_STANDARD_ERROR and not point.is_significant
        ):
            self.excluded[point.x] = "baselines_indistinguishable"
        else:
            self.points.append(point)

    def list_finished_x(self) -> list[float]:
        finished = (x for x, reason in self.excluded.items() if reason != "unfinished")
        return [*(point.x for point in self.points), *finished]

    def interpolate_position(self, x: float) -> float:
        """Return the linearly interpolated position, which is constant beyond the end points."""
        index = bisect.bisect(self.points, (x,))
        if index in (0, len(self.points)):
            return self.points[min(index, len(self.points) - 1)].position
        left, right = self.points[index - 1 : index + 1]
        return left.position + (right.position - left.position) * (x - left.x) / (right.x - left.x)


def average_series(replicates: Collection[Series]) -> Series:
    """Return the mean at each x. An x is excluded if most of its finished cells are."""
    points_by_x, reasons_by_x = defaultdict(list), defaultdict(list)
    for series in replicates:
        for point in series.points:
            points_by_x[point.x].append(point)
        for x, reason in series.excluded.items():
            reasons_by_x[x].append(reason)
    mean = Series()
    for x in sorted({*points_by_x, *reasons_by_x}):
        reasons = [reason for reason in reasons_by_x.get(x, ()) if reason != "unfinished"]
        if (count := len(points_by_x[x])) >= max(1, len(reasons)):
            _, positions, errors, predicted, gains, _ = zip(*points_by_x[x], strict=True)
            known_gains = [gain for gain in gains if not math.isnan(gain)]
            gain = sum(known_gains) / len(known_gains) if known_gains else math.nan
            position, error = sum(positions) / count, math.hypot(*errors) / count
            mean.points.append(Point(x, position, error, sum(predicted) / count, gain, count))
        else:
            mean.excluded[x] = max(reasons, key=reasons.count, default="unfinished")
    return mean
