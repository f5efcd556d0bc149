"""Proposes the cells that would make one curve's transition more precise."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from scipy.special import chdtri

from orchestrator.analysis.methods import Z_90
from orchestrator.analysis.replicates import Replicate, Transition, get_t_quantile
from orchestrator.grid.transitions import RefineConfig

Cells = Collection[tuple[Replicate, float]]
"""The replicate and k of each cell."""

MIN_SEEDS_TO_STOP = 5
VARIANCE_CONFIDENCE = 0.9
"""Stopping at the first narrow interval selects seeds that agree by chance, so the target must
hold for the upper bound on their variance at this confidence."""


def propose_cells(
    transition: Transition, cells: Cells, config: RefineConfig
) -> list[tuple[Replicate, int]]:
    """Return the cells to add to a curve that has `cells`, or none if it is precise enough."""
    k_values: dict[Replicate, set[int]] = defaultdict(set)
    for replicate, k in cells:
        k_values[replicate].add(int(k))
    known, overall = sorted({int(k) for _, k in cells}), transition.overall
    if overall.status in ("above_grid", "below_grid", "in_between"):
        new_k_values = _extend_range(transition, known, config.max_k)
        return sorted(set(itertools.product(transition.seeds, new_k_values)).difference(cells))
    if overall.status != "ok":
        return []
    proposed = set(_widen_omitted_seeds(transition, k_values, known)).difference(cells)
    if config.target_ratio:
        proposed = proposed or _approach_target(transition, k_values, config)
    else:
        # Below the standard error between seeds, a finer grid barely narrows the interval.
        standard_error = overall.noise_margin / get_t_quantile(max(2, len(transition.seeds)))
        threshold = max(math.log1p(config.tolerance), standard_error)
        if max(overall.interpolation_errors) > threshold:
            midpoints = {k for _, k in _bisect_brackets(transition, threshold)}
            proposed |= {(replicate, k) for replicate in transition.seeds for k in midpoints}
    return sorted(proposed.difference(cells))


def _extend_range(transition: Transition, known: Sequence[int], max_k: int) -> set[int]:
    """Return values of k that are up to two octaves beyond the open ends of a curve's range."""
    statuses, overall = {seed.status for seed in transition.seeds.values()}, transition.overall
    if overall.status == "in_between":  # A flat curve has no bound, and no side to extend.
        sides = {"above_grid": overall.low, "below_grid": overall.high}
        statuses = {status for status, bound in sides.items() if not math.isnan(bound)}
    proposed = set()
    if "above_grid" in statuses:
        proposed |= {min(known[-1] * factor, max(known[-1], max_k)) for factor in (2, 4)}
    if "below_grid" in statuses:
        proposed |= {max(1, known[0] // factor) for factor in (2, 4)}
    return proposed


def _widen_omitted_seeds(
    transition: Transition, k_values: Mapping[Replicate, set[int]], known: Sequence[int]
) -> Iterator[tuple[Replicate, int]]:
    """Yield a known k that about doubles the range of each seed that ends before its crossing."""
    for replicate, crossing in transition.omitted_seeds.items():
        start, end = min(k_values[replicate]), max(k_values[replicate])
        if crossing.status not in ("ok", "below_grid"):
            index = bisect.bisect(known, end * end / start) - 1
            yield replicate, known[min(index + (known[index] == end), len(known) - 1)]
        if crossing.status not in ("ok", "above_grid"):
            index = bisect.bisect_left(known, start * start / end)
            yield replicate, known[max(index - (known[index] == start), 0)]


def _bisect_brackets(transition: Transition, threshold: float) -> set[tuple[Replicate, int]]:
    return {
        (replicate, round(math.exp(sum(crossing.bracket) / 2)))
        for replicate, crossing in transition.seeds.items()
        if max(crossing.interpolation_errors) > threshold
    }


def _compute_stopping_margin(transition: Transition) -> float:
    """Return the noise margin at the upper bound on the seeds' variance. NaN for one seed."""
    if (count := _count_pools(transition.seeds)) < 2:
        return math.nan
    standard_error = transition.overall.noise_margin / get_t_quantile(count)
    return Z_90 * standard_error * math.sqrt((count - 1) / chdtri(count - 1, VARIANCE_CONFIDENCE))


def is_target_reached(transition: Transition, config: RefineConfig) -> bool:
    assert config.target_ratio
    overall, count = transition.overall, _count_pools(transition.seeds)
    if count < min(MIN_SEEDS_TO_STOP, config.max_seeds):
        return False
    # At `max_seeds` the seeds' variance did not decide their number.
    is_last = count >= config.max_seeds
    margin = overall.noise_margin if is_last else _compute_stopping_margin(transition)
    width = sum(math.hypot(margin, error) for error in overall.interpolation_errors)
    return width <= math.log(config.target_ratio)


def _count_pools(replicates: Collection[Replicate]) -> int:
    return len({replicate.pool_seed for replicate in replicates})


def _approach_target(
    transition: Transition, k_values: Mapping[Replicate, set[int]], config: RefineConfig
) -> set[tuple[Replicate, int]]:
    """Bisect brackets while interpolation takes too much of the target width, then add seeds."""
    assert config.target_ratio
    if is_target_reached(transition, config):
        return set()
    overall, margin = transition.overall, math.log(config.target_ratio) / 2
    interpolation_error = math.hypot(*overall.interpolation_errors) / math.sqrt(2)
    free_seed_count = config.max_seeds - len(k_values)
    if interpolation_error > margin / 2 or (free_seed_count <= 0 and overall.noise_margin < margin):
        midpoints = _bisect_brackets(transition, min(margin, interpolation_error) / 2)
        if new := {(replicate, k) for replicate, k in midpoints if k not in k_values[replicate]}:
            return new
    count = _count_pools(transition.seeds)
    target_count = MIN_SEEDS_TO_STOP
    if count >= MIN_SEEDS_TO_STOP:
        noise_margin = _compute_stopping_margin(transition)
        if interpolation_error >= max(margin, noise_margin):
            return set()  # The brackets are consecutive integers, so seeds cannot help.
        # The variance of few seeds is uncertain, so go half-way to the predicted number.
        allowed_variance = max(margin**2 - interpolation_error**2, margin**2 / 4)
        predicted = count * noise_margin**2 / allowed_variance
        target_count = min(2 * count, max(count + 1, round((count + predicted) / 2)))
    first_seed = 1 + max(max(replicate) for replicate in k_values)
    seeds = range(first_seed, first_seed + min(target_count - count, free_seed_count))
    known = sorted(set().union(*k_values.values()))
    index = max(1, min(len(known) - 1, bisect.bisect(known, math.exp(overall.point))))
    bracket = known[index - 1 : index + 1]
    return {(Replicate(seed, seed, seed, seed), k) for seed in seeds for k in bracket}
