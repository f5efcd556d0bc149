"""Compares a curve's cells with its two estimators, from the stored pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.curves import CellKey, Curve
from orchestrator.analysis.inputs import AnalysisInputs
from orchestrator.analysis.methods import (
    Comparison,
    Floats,
    Position,
    compute_prediction_position,
    find_unlearned,
    measure_generalisation,
)
from orchestrator.analysis.pairs import Lengths


@dataclass(frozen=True)
class CurveScores:
    """The comparison of a curve's cells with its two estimators on one distribution."""

    keys: list[CellKey]
    lengths: Lengths
    comparison: Comparison
    predicted: Position
    is_unlearned: list[bool]
    is_first_better: bool
    """Whether the first estimator has the lower risk on `train`. True if that was not scored."""
    generalising_side: int
    """-1 if the task's generalising estimator is the first, 1 if it is the second, or else 0."""
    gain_fractions: Floats
    """The part of that estimator's gain on `prior` that each model has. NaN if not measured."""


class ScoreReader:
    def __init__(self, inputs: AnalysisInputs, curve: Curve) -> None:
        self._inputs, self._curve = inputs, curve
        self._scores: dict[str, CurveScores | None] = {}
        self._comparisons: dict[tuple[object, ...], Comparison] = {}

    def read(self, distribution: str) -> CurveScores | None:
        """Return the curve's scores on `distribution`, if it has any."""
        if distribution not in self._scores:
            self._scores[distribution] = self._build_scores(distribution)
        return self._scores[distribution]

    def _compare(
        self, distribution: str, between: Sequence[str], ids: tuple[str, ...], lengths: Lengths
    ) -> Comparison:
        if (key := (distribution, between, ids, lengths)) not in self._comparisons:
            has_empty_prompt = 0 in self._curve.list_lengths(distribution)
            self._comparisons[key] = self._inputs.pairs.build_comparison(*key, has_empty_prompt)
        return self._comparisons[key]

    def _build_scores(self, distribution: str) -> CurveScores | None:
        curve, options = self._curve, self._inputs.options
        keys, lengths = curve.select_cells(distribution, options.n_examples)
        is_leftover = not (curve.requests_distribution(distribution) or options.distribution)
        if not keys or (is_leftover and not curve.requested_specs.keys() <= set(keys)):
            return None
        ids = tuple(curve.cells[key] for key in keys)
        comparison = self._compare(distribution, curve.between, ids, lengths)
        train = self._compare("train", curve.between, ids, lengths)
        has_train = not np.isnan(train.first_to_second).any()
        is_unlearned = find_unlearned(comparison, train if has_train else comparison).tolist()
        is_first_better = not has_train or bool(train.first_risk.sum() <= train.second_risk.sum())
        side = dict(zip(curve.between, (-1, 1), strict=True)).get(curve.generalising, 0)
        gains = np.full(len(ids), np.nan)
        prior_lengths = curve.list_lengths("prior")
        is_measurable = 0 in prior_lengths or len(prior_lengths) == 1
        has_prior = curve.requests_distribution("prior") or not curve.requested_specs
        if side and has_prior and is_measurable:
            prior = self._compare("prior", curve.between[::side], ids, lengths)
            gains = measure_generalisation(
                prior.model_risk, prior.second_risk, prior.no_context_risk
            )
        predicted = compute_prediction_position(comparison)
        return CurveScores(
            keys, lengths, comparison, predicted, is_unlearned, is_first_better, side, gains
        )
