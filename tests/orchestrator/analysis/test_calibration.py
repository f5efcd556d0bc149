"""Small samples of `benchmarks/calibration.py`, for the designs that are hardest to calibrate."""

import itertools

import numpy as np
import pytest

from orchestrator.analysis.families import compute_contrast
from tests.support import calibration
from tests.support.calibration import Rates, draw_outcomes, measure_rates
from tests.support.published_curves import load_halves
from tests.support.simulated_curves import (
    CAPACITY_NOISE,
    SHAPES,
    Design,
    Noise,
    simulate_transition,
)

LOGISTIC = SHAPES["logistic 2"]
NOISY = Noise(0.3, 0.05)


def measure_k_star(shapes, noise, design, draw_count):
    cases = [(shape, noise) for shape in shapes]
    return measure_rates(calibration.simulate_k_star, cases, draw_count, design)


@pytest.mark.parametrize("spacing", [2, 1, 0.25])
@pytest.mark.parametrize("seed_count", [1, 2, 3, 10])
def test_curve_without_transition_is_rarely_ok(seed_count, spacing):
    (flat, *halves), design = calibration.list_null_shapes(LOGISTIC), Design(seed_count, spacing)
    assert measure_k_star([flat], Noise(0, 0.15), design, 60).ok <= 0.05
    assert measure_k_star(halves, Noise(0, 0.09), design, 60).ok <= 0.05


@pytest.mark.parametrize("shape", SHAPES)
def test_interval_covers_transition_of_any_shape(shape):
    designs = Design(2), Design(3, 2), Design(3), Design(3, 0.25), Design(10, 2)
    rates = [measure_k_star([SHAPES[shape]], CAPACITY_NOISE, design, 60) for design in designs]
    assert min(rate.ok for rate in rates) >= 0.98
    assert np.mean([rate.coverage for rate in rates]) >= 0.85


@pytest.mark.parametrize("seed_count", [3, 10])
@pytest.mark.parametrize("shape", ["plateau at 1/2", "plateau at 0.4"])
def test_interval_covers_plateau_on_coarse_grid(shape, seed_count):
    rates = measure_k_star([SHAPES[shape]], CAPACITY_NOISE, Design(seed_count, 2), 200)
    assert rates.coverage >= 0.85


def test_interval_covers_published_shapes_on_coarse_grid():
    shapes = load_halves()[1].shapes
    assert len(shapes) > 20
    assert measure_k_star(shapes, CAPACITY_NOISE, Design(10, 2), 200).coverage >= 0.85


def test_interval_is_narrow_on_smooth_curve():
    assert measure_k_star([LOGISTIC], CAPACITY_NOISE, Design(), 200).ratio <= 1.2
    assert measure_k_star([LOGISTIC], CAPACITY_NOISE, Design(3, 2), 200).ratio <= 2


@pytest.mark.parametrize(
    "design",
    [Design(1, 0.25), Design(10, 0.25), Design(20, diverged_seeds=0.1), Design(lost_cells=0.1)],
)
def test_noisy_or_incomplete_curve_is_ok(design):
    rates = measure_k_star([LOGISTIC], Noise(0.1, 0.09), design, 100)
    assert rates.ok >= 0.97
    assert not rates.coverage < 0.85


@pytest.mark.parametrize("shape", ["logistic 2", "step"])
@pytest.mark.parametrize(
    "seed_sets", [[range(3)] * 2, [range(5), range(3, 8)], [range(3)] * 4], ids=str
)
def test_contrast_is_rarely_significant_without_effect_and_covers_one(shape, seed_sets):
    arguments = [(SHAPES[shape], NOISY)], 120, Design(), seed_sets, 0.5
    null, effect = (measure_rates(calibration.simulate_contrast, *arguments, s) for s in (0, 1))
    assert null.ok <= 0.05
    assert effect.coverage >= 0.85


def test_shared_seeds_never_widen_ratio():
    rng = np.random.default_rng(0)
    for _ in range(20):
        offsets, state = rng.normal(0, 0.3, (2, 10)), rng.integers(2**32)

        def measure_width(first_seed, offsets=offsets, state=state):
            same_rng = np.random.default_rng(state)
            transitions = [
                simulate_transition(same_rng, LOGISTIC, 5, NOISY, Design(), dict(enumerate(row, i)))
                for row, i in zip(offsets, (0, first_seed), strict=True)
            ]
            return compute_contrast(transitions, [-1, 1]).crossing.noise_margin

        assert max(measure_width(first) for first in (0, 5, 8)) <= measure_width(10) + 1e-12


@pytest.mark.parametrize(("seed_count", "deviation"), [(1, 0.1), (1, 0.2), (3, 0.2)])
def test_nearest_step_needs_rise_beyond_training_noise(seed_count, deviation):
    noise, valley = calibration.make_normal_noise(deviation), calibration.VALLEYS["parabola"]
    null, effect = (
        measure_rates(calibration.simulate_nearest_step, [(shape, noise)], 200, seed_count)
        for shape in (calibration.remove_rise(valley), valley)
    )
    assert null.ok <= 0.05
    assert effect.ok >= 0.9
    assert seed_count == 1 or effect.coverage >= 0.85


@pytest.mark.parametrize(("seed_count", "min_power"), [(1, 0), (2, 0.7), (3, 0.85)])
def test_batch_crossing_needs_both_sides_beyond_seed_noise(seed_count, min_power):
    noise = calibration.make_normal_noise(0.2)
    null, effect = (
        measure_rates(calibration.simulate_batch_crossing, [(shape, noise)], 200, seed_count)
        for shape in (np.zeros_like, calibration.REVERSALS["saturating"])
    )
    assert null.ok <= 0.05
    assert effect.ok >= min_power
    assert seed_count == 1 or effect.coverage >= 0.85


def test_target_ratio_covers_transition_at_each_stopping_time():
    cases = list(itertools.product([LOGISTIC], [Noise(s, 0.03) for s in (0.05, 0.1, 0.15)]))
    outcomes = draw_outcomes(calibration.simulate_target_ratio, cases, 240, 1.2)
    assert Rates.from_outcomes(outcomes).ratio <= 1.2
    for counts in (range(6), range(6, 12), range(12, 33)):
        stopped = [outcome for outcome in outcomes if outcome.seed_count in counts]
        assert len(stopped) >= 15
        assert Rates.from_outcomes(stopped).coverage >= 0.85
