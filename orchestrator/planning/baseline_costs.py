"""Estimates the time of baselines by timing each estimator on a few prompts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from orchestrator.evaluation.baselines import find_missing_baselines, list_baselines, use_one_thread
from orchestrator.grid.expansion import CellRequest
from orchestrator.planning import calibration
from orchestrator.planning.cpu_calibration import measure_seconds
from orchestrator.store.filesystem import Store
from trainables.evaluation import Baseline
from trainables.ops.backend import REFERENCE, Backend

_MAX_SEEDS = 3
_MAX_POOL_SIZE = 4096
"""The time for a larger pool is extrapolated."""
_CHUNK_SIZE = 128
_MAX_TIMING_SECONDS = 0.1


class MissingBaselines(NamedTuple):
    sample: Sequence[Baseline]
    multiplicity: float
    """The number of baselines that each of `sample` represents."""


def sample_missing_baselines(requests: Iterable[CellRequest], store: Store) -> MissingBaselines:
    """Return the missing baselines of a few seeds. Listing all would be slow in a large grid."""
    problems = {
        (
            id(r.cell.task),
            (training := r.cell.training).k,
            training.seed,
            training.pool_seed,
            id(r.eval_spec),
        ): r
        for r in requests
    }.values()
    seeds = sorted({request.cell.training.seed for request in problems})
    selected_seeds = set(seeds[:: max(1, math.ceil(len(seeds) / _MAX_SEEDS))])
    selected = [request for request in problems if request.cell.training.seed in selected_seeds]
    missing = find_missing_baselines(list_baselines(selected), store)
    return MissingBaselines(missing, len(problems) / max(1, len(selected)))


def _build_probe(baseline: Baseline) -> tuple[Baseline, float]:
    """Return a baseline that represents all of similar cost, and the ratio of their times."""
    test_set, pool_size, scale = baseline.test_set, math.inf, 1.0
    if baseline.estimator.needs_pool:
        k = test_set.problem.k
        pool_size = k if math.isinf(k) else min(_MAX_POOL_SIZE, 2 ** round(math.log2(k)))
        scale = 1.0 if math.isinf(k) else k / pool_size
    problem = replace(test_set.problem, k=pool_size, seed=0, pool_seed=None)
    probe = replace(baseline, test_set=replace(test_set, problem=problem, distribution="train"))
    return probe, scale


def _time_baseline(baseline: Baseline) -> float:
    """Return the CPU time for all samples, extrapolated from a growing number of them."""
    test_set = baseline.test_set
    other_problem = replace(test_set.problem, seed=1)
    warm_up = replace(test_set, problem=other_problem, lengths=test_set.lengths[-1:])
    replace(baseline, test_set=warm_up).predict(range(1))  # It imports the estimator's library.
    # The first call also includes work that the estimator does once for each problem.
    first_seconds = measure_seconds(partial(baseline.predict, range(1)))
    size, chunk_size = 1, min(_CHUNK_SIZE, test_set.samples)
    seconds = single_seconds = measure_seconds(partial(baseline.predict, range(1)))
    # Stop once the part of the time that grows with the samples is measurable.
    while size < chunk_size and (size == 1 or seconds - single_seconds < _MAX_TIMING_SECONDS):
        size = min(chunk_size, size * (2 if seconds > _MAX_TIMING_SECONDS else 8))
        seconds = measure_seconds(partial(baseline.predict, range(size)))
    slope = max(0.0, seconds - single_seconds) / max(1, size - 1)
    chunk_seconds = seconds + slope * (chunk_size - size)
    return max(0.0, first_seconds - single_seconds) + chunk_seconds * test_set.samples / chunk_size


def estimate_baseline_seconds(baselines: Sequence[Baseline]) -> float:
    """Return the time of `baselines` on one core. One that raises counts as 0: `run` reports it."""
    cached, measured, total_seconds = calibration.read_measurements(), dict[str, float](), 0.0
    # The reference backend draws the prompts, because Numba takes longer to start than a probe.
    with use_one_thread(), Backend(REFERENCE, "cpu").activate():
        for probe, scale in map(_build_probe, baselines):
            key = f"baseline {probe.id}"
            if key not in cached:
                try:
                    cached[key] = measured[key] = _time_baseline(probe)
                except Exception:
                    cached[key] = 0.0
            total_seconds += scale * cached[key]
    if measured:
        calibration.save_measurements(measured)
    return total_seconds
