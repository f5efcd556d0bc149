"""Measures how often each reported statistic is `ok`, and how often its interval is right.

A case is a pair of a shape and a noise. Each function takes its cases in turn, with the true value
anywhere between two grid points.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from orchestrator.analysis.batch_crossings import estimate_batch_crossing
from orchestrator.analysis.families import compute_contrast
from orchestrator.analysis.nearest_steps import estimate_nearest_step
from orchestrator.grid.transitions import RefineConfig
from orchestrator.store.schema import BLOCK_COUNT
from tests.support.simulated_curves import (
    LOG_2,
    make_replicate,
    simulate_refinement,
    simulate_transition,
)

TEST_NOISE = 0.04
"""The relative standard deviation of a distance over one block of test samples."""


class Outcome(NamedTuple):
    is_ok: bool
    low: float
    high: float
    """Relative to the true value, on the log scale. NaN without an interval."""
    seed_count: int = 0
    run_count: int = 0

    @staticmethod
    def from_crossing(crossing, true_value, *counts, is_ok=None):
        has_point = crossing.status == "ok"
        bounds = (x - true_value if has_point else math.nan for x in (crossing.low, crossing.high))
        return Outcome(has_point if is_ok is None else is_ok, *bounds, *counts)


class Rates(NamedTuple):
    ok: float
    coverage: float
    ratio: float
    """The median `high` / `low`."""

    @staticmethod
    def from_outcomes(outcomes):
        intervals = [(o.low, o.high) for o in outcomes if not math.isnan(o.low)]
        low, high = np.array(intervals or [(math.nan, math.nan)]).T
        coverage = np.mean((low <= 0) & (high >= 0)) if intervals else math.nan
        return Rates(np.mean([o.is_ok for o in outcomes]), coverage, np.exp(np.median(high - low)))


def draw_outcomes(simulate, cases, draw_count, *options):
    rng, selected = np.random.default_rng(0), itertools.islice(itertools.cycle(cases), draw_count)
    return [simulate(rng, shape, rng.uniform(4, 6), noise, *options) for shape, noise in selected]


def measure_rates(simulate, cases, draw_count, *options):
    return Rates.from_outcomes(draw_outcomes(simulate, cases, draw_count, *options))


def simulate_k_star(rng, shape, true_octave, noise, design):
    transition = simulate_transition(rng, shape, true_octave, noise, design)
    return Outcome.from_crossing(transition.overall, true_octave * LOG_2)


def simulate_contrast(rng, shape, true_octave, noise, design, seed_sets, correlation, slope):
    """Fit a slope to a curve for each of `seed_sets`, an octave apart. `compare` has two curves."""
    x = np.arange(len(seed_sets)) - (len(seed_sets) - 1) / 2
    shared = rng.normal(0, noise.seed * correlation**0.5, max(map(max, seed_sets)) + 1)
    transitions = []
    for seeds, shift in zip(seed_sets, slope * x, strict=True):
        offsets = rng.normal(shared, noise.seed * (1 - correlation) ** 0.5)
        arguments = shape, true_octave + shift, noise, design, {s: offsets[s] for s in seeds}
        transitions.append(simulate_transition(rng, *arguments))
    if any(transition.overall.status != "ok" for transition in transitions):
        return Outcome(False, math.nan, math.nan)
    contrast = compute_contrast(transitions, x / (x @ x))
    return Outcome.from_crossing(contrast.crossing, slope * LOG_2, is_ok=contrast.is_significant)


def simulate_target_ratio(rng, shape, true_octave, noise, target_ratio):
    config = RefineConfig(target_ratio=target_ratio)
    transition, run_count = simulate_refinement(rng, shape, true_octave, noise, config)
    overall, counts = transition.overall.widen(target_ratio), (len(transition.seeds), run_count)
    return Outcome.from_crossing(overall, true_octave * LOG_2, *counts)


def _draw_distances(rng, log_distances, draw_noise):
    """`draw_noise(rng, (seeds, axis values))` is the training noise of the log distances."""
    exact = np.exp(log_distances + draw_noise(rng, log_distances.shape))[..., None]
    return exact * rng.normal(1, TEST_NOISE, (*log_distances.shape, BLOCK_COUNT))


def simulate_nearest_step(rng, valley, true_octave, draw_noise, seed_count):
    octaves, replicates = np.arange(11.0), list(map(make_replicate, range(seed_count)))
    exact = np.tile(valley(octaves - true_octave), (seed_count, 1))
    transition = estimate_nearest_step(
        replicates, octaves * LOG_2, _draw_distances(rng, exact, draw_noise)
    )
    return Outcome.from_crossing(transition.overall, true_octave * LOG_2)


def simulate_batch_crossing(rng, reversal, true_octave, draw_noise, seed_count):
    octaves = np.arange(2.5, 8)
    log_ratios = np.tile(reversal(octaves - true_octave), (seed_count, 1))
    distances = [_draw_distances(rng, sign * log_ratios / 2, draw_noise) for sign in (1, -1)]
    keys = [(make_replicate(seed), 2**octave) for seed in range(seed_count) for octave in octaves]
    cells = [blocks.reshape(len(keys), BLOCK_COUNT) for blocks in distances]
    transition = estimate_batch_crossing(keys, cells, [False] * len(keys))
    return Outcome.from_crossing(transition.overall, true_octave * LOG_2)


def make_normal_noise(deviation):
    return lambda rng, size: rng.normal(0, deviation, size)


def make_drifting_noise(deviation):
    """Return noise that accumulates along the axis, as the difference between two runs can."""
    return lambda rng, size: rng.normal(0, deviation, size).cumsum(-1)


def make_resampled_noise(residuals):
    return lambda rng, size: rng.choice(residuals, size)


VALLEYS = {
    "parabola": lambda u: np.log(1 + u**2 / 4),
    "shallow parabola": lambda u: np.log(1 + u**2 / 16),
    "slow rise": lambda u: np.log(1 + u**2 / np.where(u < 0, 2, 12)),
    "rise to a plateau": lambda u: np.where(u < 0, -0.5 * u, np.tanh(u / 2)),
    "slow fall": lambda u: np.log(1 + u**2 / np.where(u < 0, 12, 2)),
    "V": lambda u: 0.3 * abs(u),
}
"""The log distance at u octaves from t*."""
REVERSALS = {
    "saturating": lambda u: 0.5 * np.tanh(u),
    "linear": lambda u: 0.25 * u,
    "returning": lambda u: 0.8 * u * np.exp(-(u**2) / 4),
    "lopsided": lambda u: np.where(u < 0, 0.4, 0.9) * np.tanh(u),
}
"""The log ratio of two batch sizes' distances at u octaves from their crossing."""


def remove_rise(valley):
    return lambda u: valley(np.minimum(u, 0))


def list_null_shapes(shape):
    """Return curves without a transition: flat at 1/2, or only one half of `shape`."""
    return [
        lambda u: 0 * u + 0.5,
        lambda u: shape(np.minimum(u, 0)).clip(max=0.5),
        lambda u: np.where(u < 0, 0.5, shape(u)),
    ]
