"""Takes the shapes and noise of real curves from the published stores, in two halves."""

import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator
from scipy.optimize import brentq, isotonic_regression

from orchestrator.analysis.curves import find_curves
from orchestrator.analysis.inputs import AnalysisInputs
from orchestrator.analysis.methods import METHODS
from orchestrator.analysis.scores import ScoreReader
from orchestrator.store.layout import open_store
from tests.support.environments import ROOT
from tests.support.simulated_curves import Noise

MIN_POINTS = 5


class Samples(NamedTuple):
    """Each shape is a function of the octaves from its true crossing or minimum."""

    shapes: list
    noises: list
    valleys: list
    """Log distances to the generalising estimator along the steps."""
    reversals: list
    """Log ratios of that distance after a shorter and a longer training, along k."""
    distance_noises: list
    """The residuals of log distances."""


def _make_shape(octaves, values, origin):
    spline = PchipInterpolator(octaves, values)
    return lambda u: spline(np.clip(u + origin, octaves[0], octaves[-1]))


def _make_crossing_shape(octaves, values, level):
    spline, ends = PchipInterpolator(octaves, values), [values.argmin(), values.argmax()]
    return _make_shape(octaves, values, brentq(lambda x: spline(x) - level, *octaves[ends]))


def _tabulate(keys, values):
    """Return (seeds, octaves) values, for the seeds that have every axis value."""
    index = pd.MultiIndex.from_tuples([(hash(r), np.log2(value)) for r, value in keys])
    return pd.Series(values, index).unstack().dropna(axis=1, how="all").dropna()


def _add_positions(samples, table):
    octaves, mean = table.columns.to_numpy(), isotonic_regression(table.mean()).x
    if len(octaves) < MIN_POINTS or not mean[0] < 0.25 < 0.75 < mean[-1]:
        return
    samples.shapes.append(shape := _make_crossing_shape(octaves, mean, 0.5))
    if len(table) < 2:
        return
    origins = np.linspace(octaves[0], octaves[-1], 400)
    errors = table.to_numpy()[:, None] - shape(octaves - origins[:, None])
    best = (errors**2).sum(-1).argmin(-1)
    residuals = errors[np.arange(len(table)), best]
    residuals = ((residuals - residuals.mean(0)) / np.sqrt(1 - 1 / len(table))).ravel()
    scale = residuals.std()
    samples.noises.append(Noise(origins[best].std(ddof=1), scale, 0.008, (*residuals / scale,)))


def _add_distances(samples, table):
    octaves, mean = table.columns.to_numpy(), table.mean().to_numpy()
    if len(octaves) < MIN_POINTS:
        return
    if min(mean[0], mean[-1]) > mean.min() + np.log(1.3):
        samples.valleys.append(_make_shape(octaves, mean, octaves[mean.argmin()]))
    if len(table) > 1:
        residuals = (table - mean).to_numpy() / np.sqrt(1 - 1 / len(table))
        samples.distance_noises.append(residuals.ravel())


def _add_reversals(samples, tables):
    for shorter, longer in itertools.combinations(tables, 2):
        ratio = (shorter.mean() - longer.mean()).dropna()
        octaves, values = ratio.index.to_numpy(), ratio.to_numpy()
        signs = np.sign(values[abs(values) > 0.05])
        is_clear = len(values) >= MIN_POINTS and min(-values.min(), values.max()) > np.log(1.25)
        if is_clear and (np.diff(signs) >= 0).all():
            samples.reversals.append(_make_crossing_shape(octaves, values, 0))


def _add_model(samples, inputs, curves):
    distances_by_epochs = {}
    for curve in curves:
        reader = ScoreReader(inputs, curve)
        for method in dict.fromkeys([METHODS[curve.method], METHODS["crossover"]]):
            if curve.axis == "k" and (scores := reader.read(method.distribution)):
                positions = method.compute_position(scores.comparison).value
                _add_positions(samples, _tabulate(scores.keys, positions))
        if scores := reader.read("prior"):
            table = _tabulate(scores.keys, np.log(scores.comparison.model_to_second.mean(-1)))
            if curve.axis == "k":
                distances_by_epochs[curve.config["epochs"]] = table
            else:
                _add_distances(samples, table)
    _add_reversals(samples, [table for _, table in sorted(distances_by_epochs.items())])


@functools.cache
def load_halves():
    """Return two `Samples`. All curves of one model size in one store are in the same half."""
    halves = [Samples([], [], [], [], []) for _ in range(2)]
    for path in sorted((ROOT / "results/published").glob("*/sweeps")):
        inputs, curves_by_size = AnalysisInputs.read(open_store(path.parent)), defaultdict(list)
        for curve in [*find_curves(inputs, "k"), *find_curves(inputs, "epochs")]:
            curves_by_size[tuple(curve.config[key] for key in "mlh")].append(curve)
        for _, curves in sorted(curves_by_size.items()):
            _add_model(min(halves, key=lambda half: len(half.shapes)), inputs, curves)
    return halves
