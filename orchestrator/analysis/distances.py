"""Reads the distance to the generalising estimator, which t* and batch crossings are based on."""

import json
from collections.abc import Sequence

from orchestrator.analysis.curves import Curve
from orchestrator.analysis.families import find_shared_settings
from orchestrator.analysis.inputs import AnalysisInputs, Row
from orchestrator.analysis.scores import CurveScores, ScoreReader

MIN_DISTANCE_RATIO = 1.2
"""The smallest ratio of two distances that counts as a difference, however significant it is."""


def read_distance_scores(inputs: AnalysisInputs, curve: Curve) -> CurveScores | None:
    return ScoreReader(inputs, curve).read(inputs.options.distribution or "prior")


def describe_curves(inputs: AnalysisInputs, curves: Sequence[Curve]) -> Row:
    config = find_shared_settings(curve.config for curve in curves)
    columns = {"distribution": inputs.options.distribution or "prior"}
    return config | columns | {"config": json.dumps(config), "estimator": curves[0].between[1]}
