"""Estimates the transition of each curve by each method, from the stored pairs."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.analysis.curves import CellKey, Curve
from orchestrator.analysis.inputs import AnalysisInputs
from orchestrator.analysis.methods import (
    METHODS,
    Floats,
    Position,
    get_expected_direction,
)
from orchestrator.analysis.pairs import Lengths
from orchestrator.analysis.replicates import Replicate, Transition, estimate_transition
from orchestrator.analysis.scores import ScoreReader
from orchestrator.analysis.series import Point, Series
from orchestrator.analysis.statuses import NEAR_OFFSET


@dataclass(frozen=True)
class TransitionEstimate:
    curve: Curve
    method: str
    distribution: str
    lengths: Lengths
    keys: Sequence[CellKey]
    """The cells that have the required scores."""
    transition: Transition
    best_gain_fraction: float | None = None
    """The largest among the cells near the generalising estimator, if any. NaN if not measured."""

    @property
    def is_primary(self) -> bool:
        return self.method == self.curve.method

    def count_omitted_cells(self) -> Counter[str]:
        """Return the number of the curve's cells without the required scores, by reason."""
        curve = self.curve
        counts = Counter(repeated=curve.repeated_count, unscored=len(curve.cells) - len(self.keys))
        return Counter(curve.unscored.values()) + counts


def build_series(
    keys: Iterable[CellKey],
    position: Position,
    predicted: Position,
    is_unlearned: Iterable[bool],
    gain_fractions: Floats | None = None,
) -> dict[Replicate, Series]:
    """Return each replicate's series. `keys` must be sorted."""
    if gain_fractions is None:
        gain_fractions = np.full_like(position.value, np.nan)
    replicates: dict[Replicate, Series] = defaultdict(Series)
    columns = (
        c.tolist() for c in (position.value, position.error, predicted.value, gain_fractions)
    )
    for (replicate, value), flag, *numbers in zip(keys, is_unlearned, *columns, strict=True):
        replicates[replicate].append_point(Point(math.log(value), *numbers), flag)
    return replicates


def estimate_from_series(
    curve: Curve,
    keys: Iterable[CellKey],
    replicates: dict[Replicate, Series],
    is_rising: bool | None,
) -> Transition:
    """Return the transition of `replicates`, which have the curve's cells `keys` and no others."""
    requested = defaultdict(list)
    for replicate, value in curve.requested_specs:
        requested[replicate].append(math.log(value))
    for key in sorted({*curve.requested_specs, *curve.unscored}.difference(keys)):
        reason = "diverged" if curve.unscored.get(key) == "diverged" else "unfinished"
        replicates[key[0]].excluded[math.log(key[1])] = reason
    return estimate_transition(replicates, is_rising, requested, curve.has_pool)


def estimate_curve(
    inputs: AnalysisInputs, curve: Curve, methods: Iterable[str] = METHODS
) -> Iterator[TransitionEstimate]:
    """Yield the curve's transition by each of `methods` for which it has scores."""
    reader, options = ScoreReader(inputs, curve), inputs.options
    for name in methods:
        distribution = options.distribution or METHODS[name].distribution
        if not (scores := reader.read(distribution)):
            continue
        position = METHODS[name].compute_position(scores.comparison)
        # The gain matters only to cells that could count as near the generalising estimator.
        is_near = scores.generalising_side * (position.value - 0.5) >= NEAR_OFFSET
        gains = np.where(is_near, scores.gain_fractions, np.nan)
        keys = scores.keys
        replicates = build_series(keys, position, scores.predicted, scores.is_unlearned, gains)
        is_rising = get_expected_direction(curve.axis, scores.is_first_better)
        transition = estimate_from_series(curve, keys, replicates, is_rising)
        is_refined = name == curve.method and curve.axis == options.axis and curve.requested_specs
        if options.target_ratio and is_refined:
            transition = replace(transition, overall=transition.overall.widen(options.target_ratio))
        best_gain = float(np.fmax.reduce(gains)) if is_near.any() else None
        yield TransitionEstimate(
            curve, name, distribution, scores.lengths, keys, transition, best_gain
        )


def estimate_primary_transitions(
    inputs: AnalysisInputs, curves: Iterable[Curve]
) -> Iterator[TransitionEstimate]:
    """Yield each curve's transition by its primary method, or else by the first with scores."""
    for curve in curves:
        methods = dict.fromkeys([curve.method, *METHODS])
        yield from itertools.islice(estimate_curve(inputs, curve, methods), 1)
