"""Combines the replicates of a curve into one transition with a 90% interval."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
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
_FAILURE_STATUSES = ("diverged", "not_learned", "partly_learned")
MAX_GAP_SHIFT = math.log(1.03)
"""A replicate that lacks cells in its bracket is retained if they move the mean's crossing less."""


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
    failed_seeds: dict[Replicate, Crossing] = field(default_factory=dict)
    """The replicates that did not learn. The transition is that of the others."""

    def to_row(self) -> dict[str, Any]:
        crossings = list(map(exponentiate, self.crossings)) or None
        row = {"seeds": len(self.seeds), "width": exponentiate(self.width), "crossings": crossings}
        return self.overall.to_row() | row | {"failed_seeds": len(self.failed_seeds)}


@functools.cache
def get_t_quantile(sample_count: int, probability: float = 0.95) -> float:
    return float(stdtrit(sample_count - 1, probability))


def average_by_pool(values: Mapping[Replicate, float], has_pool: bool) -> dict[Hashable, float]:
    """Return independent samples: replicates that share a pool count as one, by their mean."""
    groups: dict[Hashable, list[float]] = defaultdict(list)
    for replicate, value in values.items():
        groups[replicate.pool_seed if has_pool else replicate].append(value)
    return {key: sum(group) / len(group) for key, group in groups.items()}


def compute_mean_and_margin(
    values: Mapping[Replicate, float], has_pool: bool
) -> tuple[float, float]:
    """Return the mean and the half-width of its 90% Student's t interval, or NaN for one sample."""
    samples = average_by_pool(values, has_pool).values()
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
    """Return the transition of the replicates that learned.

    `is_rising` is the expected direction of the position; None takes it from the data. `requested`
    has the x values of the grid's own replicates, if other replicates may be left from other grids.
    """
    transition = _combine_replicates(replicates, is_rising, requested, has_pool)
    failed = {r: c for r, c in transition.seeds.items() if c.status in _FAILURE_STATUSES}
    if 2 * len(failed) >= len(transition.seeds):
        # A few seeds can pass the risk margins by chance, but cannot avoid divergence that way.
        failed = {r: c for r, c in failed.items() if _has_only_diverged(replicates[r])}
    if not 0 < len(failed) < len(transition.seeds):
        return transition
    learned = {r: series for r, series in replicates.items() if r not in failed}
    transition = _combine_replicates(learned, is_rising, requested, has_pool)
    return replace(transition, failed_seeds=failed)


def _has_only_diverged(series: Series) -> bool:
    return not series.points and set(series.excluded.values()) <= {"diverged", "unfinished"}


def _combine_replicates(
    replicates: Mapping[Replicate, Series],
    is_rising: bool | None,
    requested: Mapping[Replicate, Collection[float]],
    has_pool: bool,
) -> Transition:
    """Decide the status on the replicates' mean, and average their crossings."""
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
    if shape:
        omitted |= {r for r in seeds if _has_biasing_gap(replicates[r], seeds[r], shape)}
    if 0 < len(omitted) < len(replicates):
        retained = {r: series for r, series in replicates.items() if r not in omitted}
        transition = _combine_replicates(retained, is_rising, requested, has_pool)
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


def _has_biasing_gap(series: Series, crossing: Crossing, shape: Shape) -> bool:
    """Return whether the replicate lost cells in its bracket that move the mean's crossing."""
    start, end = crossing.bracket
    if not (gap := {x for x in series.excluded if start < x < end}):
        return False
    thinned = Series([point for point in shape.series.points if point.x not in gap])
    full, partial = locate_crossing(shape.series, shape), locate_crossing(thinned, shape)
    return not (full and partial) or abs(full.point - partial.point) > MAX_GAP_SHIFT


def _find_undecided(
    replicates: Mapping[Replicate, Series],
    seeds: Mapping[Replicate, Crossing],
    span: tuple[float, float],
) -> set[Replicate]:
    """Return the replicates that neither cross nor cover `span`."""
    undecided = set()
    for replicate, series in replicates.items():
        if seeds[replicate].status != "ok":
            finished_x = series.list_finished_x()
            if not finished_x or min(finished_x) > span[0] or max(finished_x) < span[1]:
                undecided.add(replicate)
    return undecided
