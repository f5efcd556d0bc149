"""Raventós et al.'s t*: the step at which a run is nearest to the generalising estimator."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from orchestrator.analysis.crossing import Crossing
from orchestrator.analysis.curves import Curve
from orchestrator.analysis.distances import (
    MIN_DISTANCE_RATIO,
    describe_curves,
    read_distance_scores,
)
from orchestrator.analysis.inputs import AnalysisInputs, Row
from orchestrator.analysis.methods import Floats, is_significantly_positive
from orchestrator.analysis.notes import generate_seed_notes
from orchestrator.analysis.replicates import Replicate, Transition, combine_crossings
from orchestrator.analysis.scores import CurveScores

FALSE_RISE_RATE = 0.04
ONE_SEED_DISTANCE_RATIO = 2.5
"""One seed's curvature cannot be told from noise, so this ratio is a rise on any curve."""


def build_nearest_step_rows(inputs: AnalysisInputs, curves: Iterable[Curve]) -> Iterator[Row]:
    """Yield t* for each curve along `epochs`."""
    for curve in curves:
        if scores := read_distance_scores(inputs, curve):
            transition = _estimate_curve(curve, scores)
            row = {"curve_id": curve.id, "seeds": len(transition.seeds)}
            row["note"] = "; ".join(generate_seed_notes(transition))
            yield describe_curves(inputs, [curve]) | row | transition.overall.to_row()


def _estimate_curve(curve: Curve, scores: CurveScores) -> Transition:
    indices: dict[Replicate, dict[float, int]] = defaultdict(dict)
    for index, (replicate, step) in enumerate(scores.keys):
        indices[replicate][step] = index
    most_steps = max(indices.values(), key=len)
    required = {step for _, step in curve.requested_specs} or set(most_steps)
    indices = {r: by_step for r, by_step in indices.items() if required <= by_step.keys()}
    if not indices:
        return Transition(Crossing("unfinished"), {})
    failed = {
        replicate: Crossing("not_learned")
        for replicate, by_step in indices.items()
        if all(scores.is_unlearned[index] for index in by_step.values())
    }
    if 2 * len(failed) >= len(indices):
        return Transition(Crossing("not_learned"), dict.fromkeys(indices, Crossing("not_learned")))
    learned = [replicate for replicate in indices if replicate not in failed]
    steps = sorted(set.intersection(*(set(indices[replicate]) for replicate in learned)))
    distances = scores.comparison.model_to_second[[[indices[r][s] for s in steps] for r in learned]]
    transition = estimate_nearest_step(learned, np.log(steps), distances, curve.has_pool)
    return replace(transition, failed_seeds=failed)


def estimate_nearest_step(
    replicates: Sequence[Replicate], x: Floats, distances: Floats, has_pool: bool = True
) -> Transition:
    """Return the minimum of `distances`, (replicates, steps, blocks), if both ends are higher."""
    log_distances = np.log(distances.mean(-1).clip(min=1e-30))
    i = int(log_distances.mean(0).argmin())
    mean_blocks = distances.mean(0)
    is_higher = is_significantly_positive(mean_blocks - MIN_DISTANCE_RATIO * mean_blocks[i])
    is_higher[i:] &= _find_rises(log_distances, i)
    is_higher[i::-1] &= _find_rises(log_distances[:, ::-1], len(x) - 1 - i)
    low = max(x[:i][is_higher[:i]], default=math.nan)
    high = min(x[i:][is_higher[i:]], default=math.nan)
    if not is_higher[-1]:
        overall = Crossing("above_grid", low=low)
    elif not is_higher[0]:
        overall = Crossing("below_grid", high=high)
    else:
        vertices = (_locate_vertex(x, y) for y in distances.mean(-1))
        seeds = dict(zip(replicates, vertices, strict=True))
        # Noise moves a seed's own minimum towards the flatter side, so the point is the mean's.
        vertex = _locate_vertex(x, np.exp(log_distances.mean(0)))
        margin = combine_crossings(seeds, has_pool).noise_margin
        overall = Crossing.from_errors(vertex.point, margin, vertex.interpolation_errors)
        return Transition(overall, seeds, has_pool=has_pool)
    return Transition(overall, dict.fromkeys(replicates, overall))


def _find_rises(log_distances: Floats, start: int) -> NDArray[np.bool_]:
    """Return whether each step from `start` on is above it by more than training noise."""
    rises = log_distances[:, start:].mean(0) - log_distances[:, start].mean()
    window = log_distances[:, max(0, start - 1) :]
    seed_count, step_count = window.shape
    if seed_count > 1:
        residuals = window - window.mean(0) - window.mean(1, keepdims=True) + window.mean()
        degrees = (seed_count - 1) * (step_count - 1)
        variance = (residuals**2).sum() / max(1, degrees) / seed_count
    else:
        # A second difference has six times a step's variance, and overlaps with its neighbours.
        curvatures = np.diff(window[0], 2)
        degrees = (len(curvatures) + 1) // 2
        variance = (curvatures**2).sum() / max(1, len(curvatures)) / 6
    # The minimum was selected among the steps, so the rate is divided between them.
    quantile = stdtrit(degrees, 1 - FALSE_RISE_RATE / max(1, log_distances.shape[1] - 2))
    threshold = quantile * math.sqrt(2 * variance)
    if seed_count == 1:
        threshold = np.fmin(threshold, math.log(ONE_SEED_DISTANCE_RATIO))
    return np.asarray(rises > threshold)


def _locate_vertex(x: Floats, y: Floats) -> Crossing:
    """Return the vertex of the parabola through the lowest inner point and its neighbours."""
    i = int(y[1:-1].argmin()) + 1
    slopes = np.diff(y[i - 1 : i + 2]) / np.diff(x[i - 1 : i + 2])
    midpoints = (x[i - 1 : i + 1] + x[i : i + 2]) / 2
    point = float(np.interp(0, slopes, midpoints)) if slopes[0] < slopes[1] else float(x[i])
    # A lopsided curve can have its minimum anywhere between the neighbours.
    return Crossing.from_errors(point, 0, (point - x[i - 1], x[i + 1] - point))
