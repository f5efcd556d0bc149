"""Raventós et al.'s threshold: the k from which a larger batch is nearer to the estimator."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.analysis.crossing import Crossing
from orchestrator.analysis.curves import CellKey, Curve
from orchestrator.analysis.distances import (
    MIN_DISTANCE_RATIO,
    describe_curves,
    read_distance_scores,
)
from orchestrator.analysis.families import group_families
from orchestrator.analysis.inputs import AnalysisInputs, Row
from orchestrator.analysis.methods import Floats, Position
from orchestrator.analysis.notes import generate_seed_notes
from orchestrator.analysis.replicates import (
    Replicate,
    Transition,
    estimate_transition,
    get_t_quantile,
)
from orchestrator.analysis.scores import CurveScores
from orchestrator.analysis.series import Point, Series, average_series
from orchestrator.analysis.transitions import build_series

SIDE_CONFIDENCE = 0.97
"""The confidence that each side of the crossing needs, against the variance between seeds."""
BOUND_CONFIDENCE = 0.995
"""The same for a bound, which rests on one side alone."""


def build_batch_crossing_rows(inputs: AnalysisInputs, curves: Iterable[Curve]) -> Iterator[Row]:
    """Yield a row for each pair of curves that differ only in neighbouring batch sizes."""
    for members in group_families(curves, lambda curve: curve, "batch_size").values():
        for (first, small), (second, large) in itertools.pairwise(members):
            scores = read_distance_scores(inputs, small), read_distance_scores(inputs, large)
            if scores[0] and scores[1] and scores[0].lengths == scores[1].lengths:
                row = describe_curves(inputs, [small, large]) | {"first": first, "second": second}
                if columns := _compare_distances(scores[0], scores[1]):
                    yield row | columns


def _compare_distances(small: CurveScores, large: CurveScores) -> Row | None:
    if not (keys := set(small.keys) & set(large.keys)):
        return None
    distances, is_unlearned = [], np.zeros(len(keys), bool)
    for scores in (small, large):
        is_shared = np.array([key in keys for key in scores.keys])
        distances.append(scores.comparison.model_to_second[is_shared])
        is_unlearned |= np.array(scores.is_unlearned)[is_shared]
    transition = estimate_batch_crossing(sorted(keys), distances, is_unlearned.tolist())
    notes = list(generate_seed_notes(transition))
    if transition.overall.status == "in_between":
        is_single = len(transition.seeds) == 1
        cause = "needs two seeds" if is_single else "is not significant on both sides"
        notes = [f"the difference between the batch sizes {cause}"]
    return {"seeds": len(transition.seeds), "note": "; ".join(notes)} | transition.overall.to_row()


def estimate_batch_crossing(
    keys: Sequence[CellKey], distances: Sequence[Floats], is_unlearned: Iterable[bool]
) -> Transition:
    """`distances` has the smaller batch size's and the larger one's, each (cells, blocks)."""
    # Scale the relative difference so that `MIN_DISTANCE_RATIO` is a position of 1/4 or 3/4.
    scale = (MIN_DISTANCE_RATIO + 1) / (MIN_DISTANCE_RATIO - 1) / 4
    total = distances[0] + distances[1]
    position = Position.from_ratio(total / 2 + scale * (distances[0] - distances[1]), total)
    replicates = build_series(keys, position, position, is_unlearned)
    test = _SideTest(replicates)
    # Both batch sizes agree again far from the crossing, so only the part between extremes counts.
    points = sorted(test.points, key=lambda point: point.position)
    if points and points[0].position < 0.5 < points[-1].position:
        start, end = sorted((points[0].x, points[-1].x))
        for replicate, series in replicates.items():
            inner = [point for point in series.points if start <= point.x <= end]
            replicates[replicate] = replace(series, points=inner)
    transition = estimate_transition(replicates, is_rising=True)
    return replace(transition, overall=test.confirm(transition.overall))


class _SideTest:
    """Tests the mean position of a range of k against the seeds' variance, pooled over all k."""

    def __init__(self, replicates: Mapping[Replicate, Series]) -> None:
        self.points = average_series(replicates.values()).points
        means = {point.x: point.position for point in self.points}
        residuals = [
            point.position - means[point.x]
            for series in replicates.values()
            for point in series.points
            if point.x in means
        ]
        self._degrees = len(residuals) - len(means)
        self._variance = sum(r**2 for r in residuals) / max(1, self._degrees)

    def _find_side(self, points: Sequence[Point], confidence: float) -> int:
        """Return 1 or -1 if the mean of `points` is significantly above or below 1/2, or else 0."""
        if not self._degrees:
            return 0
        offset = sum(p.replicate_count * (p.position - 0.5) for p in points)
        variance = sum(
            max(p.replicate_count * self._variance, (p.replicate_count * p.error) ** 2)
            for p in points
        )
        threshold = get_t_quantile(self._degrees + 1, confidence) * math.sqrt(variance)
        return (offset > threshold) - (offset < -threshold)

    def confirm(self, crossing: Crossing) -> Crossing:
        """Return `crossing` without the status and the bounds that training noise can explain."""
        if crossing.status in ("ok", "non_monotone"):
            for index in range(1, len(self.points)):
                parts = self.points[:index], self.points[index:]
                if math.prod(self._find_side(part, SIDE_CONFIDENCE) for part in parts) < 0:
                    return crossing
            return Crossing("in_between")
        before = [point for point in self.points if point.x <= crossing.low]
        after = [point for point in self.points if point.x >= crossing.high]
        low = crossing.low if self._find_side(before, BOUND_CONFIDENCE) else math.nan
        high = crossing.high if self._find_side(after, BOUND_CONFIDENCE) else math.nan
        is_unbounded = crossing.status.endswith("_grid") and math.isnan(low) and math.isnan(high)
        return Crossing("in_between" if is_unbounded else crossing.status, low=low, high=high)
