"""Simulates curves with a known transition, for tests and `benchmarks/calibration.py`."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from orchestrator.analysis.replicates import Replicate, estimate_transition
from orchestrator.analysis.series import Point, Series
from orchestrator.search.proposals import propose_cells

LOG_2 = math.log(2)

SHAPES = {
    **{f"logistic {s}": lambda u, s=s: expit(s * u) for s in (1, 2, 4, 8, 16)},
    **{f"Gompertz {s}": lambda u, s=s: 0.5 ** np.exp(-s * u) for s in (1.5, 3)},
    "reflected Gompertz 1.5": lambda u: 1 - 0.5 ** np.exp(1.5 * u),
    "normal": lambda u: ndtr(1.5 * u),
    "hyperbola": lambda u: np.clip(1 - 2.0 ** (-u - 1), 0, 1),
    "ramp": lambda u: np.clip(0.5 + u / 2, 0, 1),
    "slopes 4 and 1.5": lambda u: expit(np.where(u < 0, 4, 1.5) * u),
    "step": lambda u: 1.0 * (u > 0),
    "step from 0.15 to 0.85": lambda u: 0.15 + 0.7 * (u > 0),
    "plateau at 1/2": lambda u: (expit(3 * u - 3) + expit(3 * u + 3)) / 2,
    "plateau at 0.4": lambda u: 0.4 * expit(3 * u + 6) + 0.6 * expit(2 * u - 1.6),
}
"""The position at u octaves from the transition. A number is a slope per octave."""


class Noise(NamedTuple):
    seed: float
    """The standard deviation of a seed's transition, in octaves."""
    cell: float
    """The standard deviation of a cell's position from training."""
    evaluation: float = 0.008
    residuals: tuple[float, ...] = ()
    """Values of unit variance to resample a cell's noise from. If empty, it is normal."""

    def perturb(self, rng, positions):
        size = np.shape(positions)
        draws = rng.choice(self.residuals, size) if self.residuals else rng.normal(size=size)
        return positions + self.cell * draws + rng.normal(0, self.evaluation, size)


CAPACITY_NOISE = Noise(seed=0.04, cell=0.015)


class Design(NamedTuple):
    """A sweep over k from 1 to 1,024, and what goes wrong in it."""

    seed_count: int = 3
    spacing: float = 1.0
    """In octaves."""
    lost_cells: float = 0.0
    diverged_seeds: float = 0.0
    cluster_distance: float = 0.0
    """In octaves, between two equally likely clusters of seeds."""
    is_bracketed: bool = False
    """Whether the seeds after the first have only the two values of k around its crossing."""


def make_replicate(seed):
    return Replicate.from_config({"seed": seed})


def build_series(positions, error=0.0, octaves=None):
    """Return a series on `octaves`, by default 0, 1, ... A string is a reason for exclusion."""
    series, errors = Series(), np.broadcast_to(error, len(positions)).tolist()
    octaves = range(len(positions)) if octaves is None else octaves
    for octave, position, error in zip(octaves, positions, errors, strict=True):
        if isinstance(position, str):
            series.excluded[octave * LOG_2] = position
        else:
            series.append_point(Point(octave * LOG_2, position, error, position))
    return series


def simulate_transition(rng, shape, true_octave, noise, design, seed_offsets=None):
    """`seed_offsets` maps each seed to its own transition's offset, which is otherwise drawn."""
    if seed_offsets is None:
        sides = rng.choice([-0.5, 0.5], design.seed_count)
        seed_offsets = dict(enumerate(rng.normal(sides * design.cluster_distance, noise.seed)))
    octaves, replicates = np.arange(0, 10.01, design.spacing), {}
    for seed, offset in seed_offsets.items():
        positions = noise.perturb(rng, shape(octaves - true_octave - offset))
        is_lost = rng.random(len(octaves)) < design.lost_cells
        values = ["unfinished" if lost else y for y, lost in zip(positions, is_lost, strict=True)]
        if rng.random() < design.diverged_seeds:
            values = ["diverged"] * len(values)
        replicates[make_replicate(seed)] = build_series(values, noise.evaluation, octaves.tolist())
        if design.is_bracketed and len(replicates) == 1:
            index = int(np.clip((positions < 0.5).sum(), 1, len(octaves) - 1))
            octaves = octaves[index - 1 : index + 1]
    return estimate_transition(replicates, is_rising=True)


def simulate_refinement(rng, shape, true_octave, noise, config, k_values=(1, 32, 1024)):
    """Run `refine` from one seed, and return its final transition and number of runs."""
    positions, offsets = {}, defaultdict(lambda: rng.normal(true_octave, noise.seed))
    new_cells = list(itertools.product([make_replicate(0)], k_values))
    for _ in range(config.max_rounds + 1):
        for replicate, k in new_cells:
            exact = shape(np.float64(math.log2(k) - offsets[replicate]))
            positions[replicate, k] = float(noise.perturb(rng, exact))
        series = defaultdict(Series)
        for (replicate, k), y in sorted(positions.items()):
            series[replicate].append_point(Point(math.log(k), y, noise.evaluation, y))
        requested = {replicate: s.list_finished_x() for replicate, s in series.items()}
        transition = estimate_transition(series, True, requested)
        if not (new_cells := propose_cells(transition, positions, config)):
            break
    return transition, len(positions)
