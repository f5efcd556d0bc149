"""Decides whether a series goes from one estimator to the other, and if not, why."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.analysis.methods import MIN_GAIN_FRACTION, REGIME_THRESHOLD
from orchestrator.analysis.series import Point, Series

NEAR_OFFSET = 0.5 - REGIME_THRESHOLD
"""The minimum distance from 1/2 of a position that is near an estimator."""
MIN_RETURN_OFFSET = 0.05

STATUS_DESCRIPTIONS = {
    "ok": "the model is near one estimator before the crossing and near the other after it",
    "below_grid": "the curve is already past the crossing at its first point",
    "above_grid": "the curve has not reached the crossing at its last point",
    "in_between": "the curve reaches 1/2 but not both estimators: it is flat, or ends too soon",
    "non_monotone": "the curve crosses and returns, or seeds cross in opposite directions",
    "not_learned": "the model is near neither estimator, and worse than both",
    "partly_learned": "the model is near one estimator, and beyond that worse than both",
    "baselines_indistinguishable": "where the curve would cross, the two estimators are too close",
    "diverged": "the runs that would decide a seed's crossing diverged",
    "unfinished": "the cells that would decide the crossing failed or are pending",
}


class Classification(NamedTuple):
    status: str
    low: float = math.nan
    high: float = math.nan
    """Bounds on the crossing's x. If `ok`, the innermost points that are near each estimator."""
    direction: int = 0
    """If `ok`, 1 for a rising position and -1 for a falling one."""


def get_side(point: Point) -> int:
    return 1 if point.position > 0.5 else -1


def _is_near(point: Point) -> bool:
    """Return whether the model is near an estimator.

    The predictions must agree: a constant excess risk over a shrinking gap between the estimators
    moves the position by risk, although the model is unchanged. An underfitted model resembles the
    generalising estimator on `train`, so it must also gain from the prompt on fresh functions.
    """
    if point.gain_fraction < MIN_GAIN_FRACTION:
        return False
    offsets = (get_side(point) * (value - 0.5) for value in (point.position, point.predicted))
    return min(offsets) >= NEAR_OFFSET and point.is_significant


def split_by_side(series: Series) -> list[list[Point]]:
    """Return the points that are clearly away from 1/2, grouped into runs on the same side.

    The margin allows for training noise, so it shrinks like the standard error of a mean. The rate
    of spurious returns is then independent of the number of replicates.
    """
    clear = (
        point
        for point in series.points
        if abs(point.position - 0.5)
        >= max(MIN_RETURN_OFFSET, NEAR_OFFSET / math.sqrt(point.replicate_count))
        and point.is_significant
    )
    return [list(points) for _, points in itertools.groupby(clear, get_side)]


def _ends_near(points: Sequence[Point], side: int) -> bool:
    """Return whether the mean of some prefix is near `side`, unlike one outlier of a flat curve."""
    sums = itertools.accumulate(side * (point.position - 0.5) - NEAR_OFFSET for point in points)
    return max(sums) >= 0


def classify_series(series: Series, is_rising: bool) -> Classification:
    """Return the status of `series`. `is_rising` is the expected direction of its position."""
    runs, points = split_by_side(series), series.points
    if len(runs) > 2:
        return Classification("non_monotone")
    if len(runs) == 2:
        direction = get_side(runs[1][0])
        before, after = ([point.x for point in run if _is_near(point)] for run in runs)
        low = before[-1] if before and _ends_near(points, -direction) else math.nan
        high = after[0] if after and _ends_near(points[::-1], direction) else math.nan
        if low < high:
            return Classification("ok", low, high, direction)
        return _explain_missing_end(series, "in_between", low, high)

    # A position by risk gives no bound if the predictions are near the other estimator.
    significant = [
        point
        for point in points
        if point.is_significant and get_side(point) * (point.predicted - 0.5) > -NEAR_OFFSET
    ]
    sides = set(map(get_side, significant))
    if len(sides) == 1:
        if (sides == {-1}) == is_rising:
            return _explain_missing_end(series, "above_grid", significant[-1].x, math.nan)
        return _explain_missing_end(series, "below_grid", math.nan, significant[0].x)
    near = [point for point in points if _is_near(point)]
    if near and get_side(near[0]) == get_side(significant[0]):
        return _explain_missing_end(series, "in_between", near[-1].x, math.nan)
    return _explain_missing_end(series, "in_between", math.nan, near[0].x if near else math.nan)


def _explain_missing_end(series: Series, status: str, low: float, high: float) -> Classification:
    """Return `status`, or the reason why the cells beyond the known bound are excluded."""
    excluded = series.excluded
    reasons = [excluded[x] for x in sorted(excluded) if not (x < low or x > high)]
    if reasons:
        status = max(reasons, key=reasons.count)
    if status == "not_learned" and any(map(_is_near, series.points)):
        status = "partly_learned"
    return Classification(status) if status == "not_learned" else Classification(status, low, high)
