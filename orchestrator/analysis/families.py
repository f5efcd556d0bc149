"""Groups curves that differ in one setting, and compares their transitions seed by seed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from orchestrator.analysis.crossing import Crossing
from orchestrator.analysis.curves import Curve
from orchestrator.analysis.replicates import Replicate, Transition, average_by_pool, get_t_quantile
from trainables.settings import to_canonical_json

SIGNIFICANCE_LEVEL = 0.04
MIN_SHARED_SEEDS = 4
"""With fewer, the shared replicates alone too often give a narrow interval by chance."""


def get_setting(config: Mapping[str, Any], setting: str) -> Any:
    """Return the value of a setting such as `lr` or `optimizer.beta2`, or None."""
    value: Any = config
    for part in setting.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return math.inf if value == "inf" else value


def remove_setting(config: Mapping[str, Any], setting: str) -> dict[str, Any]:
    head, _, tail = setting.partition(".")
    result = {key: value for key, value in config.items() if key != head}
    if tail and head in config:
        value = config[head]
        result[head] = remove_setting(value, tail) if isinstance(value, Mapping) else value
    return result


def get_sort_key(value: Any) -> tuple[int, Any]:
    """Order None, then numbers, then all other values by their JSON."""
    if isinstance(value, int | float):
        return 1, value
    return (0, 0) if value is None else (2, to_canonical_json(value))


def group_families[T](
    items: Iterable[T], get_curve: Callable[[T], Curve], setting: str, free: Sequence[str] = ()
) -> dict[str, list[tuple[Any, T]]]:
    """Return (value, item) pairs sorted by value, for each family of two or more curves.

    A family's curves differ only in `setting` and in the settings of `free`. The key is its JSON.
    """
    families = defaultdict(list)
    for item in items:
        curve = get_curve(item)
        identity = remove_setting(curve.identity, setting) | dict.fromkeys([setting, *free])
        families[to_canonical_json(identity)].append((get_setting(curve.config, setting), item))
    return {
        key: sorted(members, key=lambda member: get_sort_key(member[0]))
        for key, members in families.items()
        if len(members) > 1
    }


def find_shared_settings(configs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = configs
    return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}


class Contrast(NamedTuple):
    crossing: Crossing
    seed_count: int
    """The number of replicates that all transitions share."""
    is_significant: bool
    """Whether the sum differs from 0, in either direction, at `SIGNIFICANCE_LEVEL`."""


class _NoisySum(NamedTuple):
    margin: float
    """The half-width of the 90% interval. NaN if a transition has one sample."""
    point: float
    sample_count: int
    """That of the transition with the fewest samples."""


def _sum_samples(
    samples: Sequence[Mapping[Hashable, float]], weights: Sequence[float]
) -> _NoisySum:
    """Return the weighted sum of the means of `samples`, which are paired by their keys.

    A key's deviations are added before they are squared. That gives the paired variance if all keys
    are shared, and the sum of the variances if none is.
    """
    point, count = 0.0, min(map(len, samples))
    deviations: dict[Hashable, float] = defaultdict(float)
    for weight, values in zip(weights, samples, strict=True):
        mean = fmean(values.values())
        point += weight * mean
        scale = weight / math.sqrt(len(values) * (len(values) - 1) or 1)
        for key, value in values.items():
            deviations[key] += scale * (value - mean)
    quantile = get_t_quantile(count) if count > 1 else math.nan
    return _NoisySum(quantile * math.hypot(*deviations.values()), point, count)


def compute_contrast(transitions: Sequence[Transition], weights: Sequence[float]) -> Contrast:
    """Return a weighted sum of the logs of `ok` transitions, with its 90% interval.

    A replicate has the same pool and test samples in every curve, so its crossings are paired.
    """
    terms = list(zip(weights, transitions, strict=True))
    shared = set.intersection(*(set(transition.seeds) for transition in transitions))
    has_pool = any(transition.has_pool for transition in transitions)

    def sum_replicates(selections: Iterable[Collection[Replicate]]) -> _NoisySum:
        pairs = zip(transitions, selections, strict=True)
        points = ({r: t.seeds[r].point for r in sorted(seeds)} for t, seeds in pairs)
        return _sum_samples([average_by_pool(values, has_pool) for values in points], weights)

    total = sum_replicates(transition.seeds for transition in transitions)
    # Unshared replicates add their pools' variance, which can outweigh their information.
    if len(shared) >= MIN_SHARED_SEEDS and any(len(t.seeds) > len(shared) for t in transitions):
        paired = sum_replicates([shared] * len(terms))
        total = paired if paired.margin < total.margin else total
    unpaired_margin = math.hypot(*(w * t.overall.noise_margin for w, t in terms))
    # In a difference, pairing can seem to add variance only by chance.
    is_capped = len(terms) == 2 and unpaired_margin < total.margin
    margin = unpaired_margin if is_capped or not shared else total.margin
    # A negative weight turns an error above a transition into one below the sum.
    scaled = [
        [abs(w) * e for e in t.overall.interpolation_errors[:: -1 if w < 0 else 1]]
        for w, t in terms
    ]
    errors = [math.hypot(*side) for side in zip(*scaled, strict=True)]
    if len(terms) == 2 and shared:
        correlation = fmean(
            _estimate_correlation(*(t.seeds[s] for t in transitions)) for s in sorted(shared)
        )
        for side in (0, 1):
            remainder = max(
                0, scaled[0][side] - scaled[1][1 - side], scaled[1][side] - scaled[0][1 - side]
            )
            errors[side] = math.sqrt(
                (1 - correlation) * errors[side] ** 2 + correlation * remainder**2
            )
    crossing = Crossing.from_errors(total.point, margin, (errors[0], errors[1]))
    count = max(2, total.sample_count)
    factor = get_t_quantile(count, 1 - SIGNIFICANCE_LEVEL / 2) / get_t_quantile(count)
    error_towards_zero = errors[0] if total.point > 0 else errors[1]
    is_significant = abs(total.point) > math.hypot(factor * margin, error_towards_zero)
    return Contrast(crossing, len(shared), is_significant)


def _estimate_correlation(first: Crossing, second: Crossing) -> float:
    """Return the correlation of two interpolation errors, which cancel in a difference.

    The error has about one period per bracket, so it is shared by crossings that are close
    together. Steps can be anywhere in their brackets, so their errors can add up instead.
    """
    width = first.bracket[1] - first.bracket[0]
    uncertainty = max(sum(crossing.interpolation_errors) for crossing in (first, second))
    distance = (2 * math.pi * abs(second.point - first.point) + 2 * uncertainty) / width
    return max(-((uncertainty / width) ** 2), 1 - distance**2)
