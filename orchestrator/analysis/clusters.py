"""Detects seeds whose crossings form two clusters, so that their mean describes neither."""

import itertools
import math

from orchestrator.analysis.replicates import Transition, average_by_pool

MIN_CLUSTER_SIZE = 2
MIN_CLUSTER_GAP = math.log(1.5)


def _get_max_unexplained_fraction(count: int) -> float:
    """Return the variance that the best split leaves in about 1% of normal samples of `count`."""
    return 0.36 * math.exp(-((12 / (count - 2)) ** 0.7))


def find_clusters(transition: Transition) -> list[list[float]]:
    """Return the x of the crossings in each of two clusters, or none if there is only one."""
    if transition.overall.status != "ok" or len(transition.seeds) < 2 * MIN_CLUSTER_SIZE:
        return []
    points = {replicate: crossing.point for replicate, crossing in transition.seeds.items()}
    x = sorted(average_by_pool(points, transition.has_pool).values())
    if (count := len(x)) < 2 * MIN_CLUSTER_SIZE:
        return []
    mean = sum(x) / count
    sums = [0.0, *itertools.accumulate(value - mean for value in x)]
    explained, index = max(
        (sums[i] ** 2 * count / (i * (count - i)), i)
        for i in range(MIN_CLUSTER_SIZE, count - MIN_CLUSTER_SIZE + 1)
    )
    total = sum((value - mean) ** 2 for value in x)
    # A steep curve's crossings gather at the middles of its brackets.
    min_gap = max(MIN_CLUSTER_GAP, 1.5 * sum(transition.overall.interpolation_errors))
    is_separated = total - explained < _get_max_unexplained_fraction(count) * total
    return [x[:index], x[index:]] if is_separated and x[index] - x[index - 1] > min_gap else []
