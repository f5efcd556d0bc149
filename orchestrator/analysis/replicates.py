"""Combines the replicates of a curve into one transition with a 90% interval."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from scipy.special import stdtrit

from orchestrator.analysis.crossing import (
    Crossing,
    Shape,
    exponentiate,
    list_crossings,
    locate_crossing,
)
from orchestrator.analysis.series import Series, average_series
from orchestrator.analysis.statuses import classify_series

_STATUS_PRIORITY = (
    *("not_learned", "partly_learned", "diverged", "non_monotone"),
    *("baselines_indistinguishable", "unfinished", "in_between"),
)


class Replicate(NamedTuple):
    """A distinct combination of seeds. Each of the last three defaults to `seed`."""

    seed: int
    pool_seed: int
    init_seed: int
    data_seed: int

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Replicate":
        values = map(config.get, SEED_SETTINGS)
        return Replicate(*(config["seed"] if value is None else value for value in values))


SEED_SETTINGS = Replicate._fields


@dataclass(frozen=True)
class Transition:
    overall: Crossing
    seeds: dict[Replicate, Crossing]
    omitted_seeds: dict[Replicate, Crossing] = field(default_factory=dict)
    """The replicates that lack the cells to decide."""
    has_pool: bool = True
    is_reversed: bool = False
    """Whether the crossing's direction is opposite to the expected one."""
    width: float = math.nan
    crossings: tuple[float, ...] = ()
    """The x of each crossing of the replicates' mean, if the status is `non_monotone`."""

    def to_row(self) -> dict[str, Any]:
        crossings = list(map(exponentiate, self.crossings)) or None
        row = {"seeds": len(self.seeds), "width": exponentiate(self.width), "crossings": crossings}
        return self.overall.to_row() | row


@functools.cache
def get_t_quantile(sample_count: int) -> float:
    return float(stdtrit(sample_count - 1, 0.95))


def compute_mean_and_margin(
    values: Mapping[Replicate, float], has_pool: bool
) -> tuple[float, float]:
    """Return the mean and the half-width of its 90% Student's t interval, or NaN for one sample.

    Replicates that share a pool are not independent, so their mean counts as one sample.
    """
    groups = defaultdict(list)
    for replicate, value in values.items():
        groups[replicate.pool_seed if has_pool else replicate].append(value)
    samples = [sum(group) / len(group) for group in groups.values()]
    mean = sum(samples) / (count := len(samples))
    if count == 1:
        return mean, math.nan
    variance = sum((sample - mean) ** 2 for sample in samples) / (count - 1)
    return mean, get_t_quantile(count) * math.sqrt(variance / count)


def combine_crossings(seeds: Mapping[Replicate, Crossing], has_pool: bool) -> Crossing:
    """Return the mean with a 90% interval, or a status and bounds if any seed has no crossing."""
    crossings, count = seeds.values(), len(seeds)
    statuses = [crossing.status for crossing in crossings]
    if set(statuses) != {"ok"}:
        majority_status = max(("above_grid", "below_grid"), key=statuses.count)
        status = next((s for s in _STATUS_PRIORITY if s in statuses), majority_status)
        # A bound on the mean needs that bound from every seed; otherwise NaN propagates.
        low, high = sum(c.low for c in crossings), sum(c.high for c in crossings)
        return Crossing(status, low=low / count, high=high / count)
    point, margin = compute_mean_and_margin({r: c.point for r, c in seeds.items()}, has_pool)
    # The seeds' variance includes the evaluation noise, but can be smaller than it by chance.
    if margin < (min_margin := math.hypot(*(c.noise_margin for c in crossings)) / count):
        margin = min_margin
    below, above = (sum(c.interpolation_errors[i] for c in crossings) / count for i in (0, 1))
    return Crossing.from_errors(point, margin, (below, above))


def estimate_transition(
    replicates: Mapping[Replicate, Series],
    is_rising: bool | None,
    requested: Mapping[Replicate, Collection[float]] = {},
    has_pool: bool = True,
) -> Transition:
    """Decide the status on the replicates' mean, and average their crossings.

    `is_rising` is the expected direction of the position; None takes it from the data. `requested`
    has the x values of the grid's own replicates, if other replicates may be left from other grids.
    """
    mean = average_series(replicates.values())
    if is_rising is None:
        is_rising = not mean.points or mean.points[-1].position >= mean.points[0].position
    status, low, high, direction = classify_series(mean, is_rising)
    if status == "non_monotone":
        # Replicates with different x values enter and leave the mean, which can look like a return.
        most_x = max((set(series.list_finished_x()) for series in replicates.values()), key=len)
        uniform = average_series(
            [s for s in replicates.values() if set(s.list_finished_x()) == most_x]
        )
        if (result := classify_series(uniform, is_rising)).status == "ok":
            status, low, high, direction = result
    shape = Shape(mean, direction) if status == "ok" else None
    seeds = {r: _find_crossing(series, shape, is_rising) for r, series in replicates.items()}

    requested_x = {x for values in requested.values() for x in values}
    finished_x = requested_x.intersection(mean.list_finished_x()) or mean.list_finished_x()
    span = (low, high) if shape else (min(finished_x, default=0), max(finished_x, default=0))
    omitted = _find_undecided(replicates, seeds, span) | {
        replicate
        for replicate in seeds.keys() - requested.keys()
        if any(seeds[replicate].bracket[0] < x < seeds[replicate].bracket[1] for x in requested_x)
        and not requested_x.issubset(replicates[replicate].list_finished_x())
    }
    if 0 < len(omitted) < len(replicates):
        retained = {r: series for r, series in replicates.items() if r not in omitted}
        transition = estimate_transition(retained, is_rising, requested, has_pool)
        omitted_seeds = transition.omitted_seeds | {r: seeds[r] for r in sorted(omitted)}
        return replace(transition, omitted_seeds=omitted_seeds)

    overall = combine_crossings(seeds, has_pool)
    if shape and overall.status == "ok":
        is_reversed = (direction > 0) != is_rising
        return Transition(overall, seeds, {}, has_pool, is_reversed, shape.width)
    if status == "non_monotone":
        return Transition(Crossing(status), seeds, crossings=tuple(list_crossings(mean)))
    if overall.status == "ok":  # Every seed crosses but their mean does not: directions differ.
        overall = Crossing("non_monotone")
    elif not shape and overall.status in ("in_between", "non_monotone"):
        overall = Crossing(status, low=low, high=high)  # The mean is less noisy than a seed.
    return Transition(overall, seeds)


def _find_crossing(series: Series, mean_shape: Shape | None, is_rising: bool) -> Crossing:
    """Return a replicate's crossing in the mean's direction, or else its result on its own."""
    if mean_shape and (crossing := locate_crossing(series, mean_shape)):
        return crossing
    status, low, high, direction = classify_series(series, is_rising)
    if status != "ok":
        return Crossing(status, low=low, high=high)
    crossing = None if mean_shape else locate_crossing(series, Shape(series, direction))
    return crossing or Crossing("non_monotone")


def _find_undecided(
    replicates: Mapping[Replicate, Series],
    seeds: Mapping[Replicate, Crossing],
    span: tuple[float, float],
) -> set[Replicate]:
    """Return the replicates that neither cross nor cover `span`, and any with no wider a range.

    Retaining those that happen to cross within such a range would bias the mean towards it.
    """
    if all(crossing.status == "ok" for crossing in seeds.values()):
        return set()
    ranges = {}
    for replicate, series in replicates.items():
        finished_x = series.list_finished_x()
        ranges[replicate] = min(finished_x, default=math.inf), max(finished_x, default=-math.inf)
    too_narrow = {
        (start, end)
        for replicate, (start, end) in ranges.items()
        if seeds[replicate].status != "ok" and (start > span[0] or end < span[1])
    }
    return {
        replicate
        for replicate, (start, end) in ranges.items()
        if any(outer[0] <= start and end <= outer[1] for outer in too_narrow)
    }
