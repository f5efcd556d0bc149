"""Measures the false `ok` rate, the coverage and the power of every reported statistic.

The shapes and noise are formulas and curves of the published stores, in two halves. Constants are
chosen with `--half fit`, and results are reported from the default, `--half test`.
"""

import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import typer

from orchestrator.commands.console import print_table

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import calibration
from tests.support.calibration import Rates, draw_outcomes, measure_rates
from tests.support.published_curves import load_halves
from tests.support.simulated_curves import CAPACITY_NOISE, SHAPES, Design, Noise

MAX_FALSE_RATE, MIN_COVERAGE = 0.05, 0.85
K_STAR_DESIGNS = {
    "1 seed": Design(1),
    "2 seeds": Design(2),
    "3 seeds": Design(3),
    "10 seeds": Design(10),
    "3 seeds, two octaves": Design(3, spacing=2),
    "10 seeds, two octaves": Design(10, spacing=2),
    "3 seeds, quarter octaves": Design(3, spacing=0.25),
    "3 seeds, 10% of cells lost": Design(3, lost_cells=0.1),
    "5 seeds, 4 of them on one bracket": Design(5, is_bracketed=True),
    "3 seeds, 10% diverge": Design(3, diverged_seeds=0.1),
    "20 seeds, 10% diverge": Design(20, diverged_seeds=0.1),
    "3 seeds in two clusters": Design(3, cluster_distance=2),
    "10 seeds in two clusters": Design(10, cluster_distance=2),
}
SEED_SETS = {
    "2 shared seeds": [range(2)] * 2,
    "3 shared seeds": [range(3)] * 2,
    "10 shared seeds": [range(10)] * 2,
    "3 seeds, none shared": [range(3), range(3, 6)],
    "10 seeds, 2 shared": [range(10), range(8, 18)],
    "5 and 12 seeds, 5 shared": [range(5), range(12)],
}
SLOPE_SEED_SETS = {
    "4 curves, 3 seeds": [range(3)] * 4,
    "4 curves, 3 to 10 seeds": [range(count) for count in (3, 10, 5, 8)],
}
TARGET_RATIOS = 1.1, 1.2, 1.3
STOPPING_RANGES = {"up to 9": range(10), "10 to 19": range(10, 20), "20 to 32": range(20, 33)}
MIN_STOPPING_COUNT = 50

Measurement = tuple[str, float, Rates]
"""A design, its false `ok` rate, and its rates with a true effect."""


class Calibration:
    def __init__(self, half: int, draw_count: int) -> None:
        samples, rng = load_halves()[half], np.random.default_rng(0)
        self.draw_count = draw_count

        def combine(shapes: list[Any], noises: list[Any]) -> list[Any]:
            cases = list(itertools.product(shapes, noises))
            return [cases[index] for index in rng.permutation(len(cases))]

        def select(formulas: dict[str, Any]) -> list[Any]:
            return list(formulas.values())[half::2]

        noises = [CAPACITY_NOISE, Noise(0.15, 0.03), Noise(0.3, 0.05), *samples.noises]
        self.shapes = [*select(SHAPES), *samples.shapes]
        self.cases = combine(self.shapes, noises)
        null_shapes = [null for s in self.shapes for null in calibration.list_null_shapes(s)]
        self.null_cases = combine(null_shapes, [*noises, *[Noise(0, 0.15)] * len(noises)])
        valleys = [*select(calibration.VALLEYS), *samples.valleys]
        reversals = [*select(calibration.REVERSALS), *samples.reversals]
        self.valleys, self.reversals = valleys, reversals
        self.distance_noises = {
            "published noise": list(map(calibration.make_resampled_noise, samples.distance_noises)),
            "10% noise": [calibration.make_normal_noise(0.1)],
            "20% noise": [calibration.make_normal_noise(0.2)],
            "5% drift": [calibration.make_drifting_noise(0.05)],
        }
        self.combine = combine
        counts = zip(samples._fields, map(len, samples), strict=True)
        print("Published: " + ", ".join(f"{count} {name}" for name, count in counts))

    def measure_k_star(self) -> Iterator[Measurement]:
        for name, design in K_STAR_DESIGNS.items():
            null, effect = (
                measure_rates(calibration.simulate_k_star, cases, self.draw_count, design)
                for cases in (self.null_cases, self.cases)
            )
            yield name, null.ok, effect
        # Little noise leaves the interpolation error alone to cover, shape by shape.
        for name in ("3 seeds", "3 seeds, two octaves", "10 seeds, two octaves"):
            options = self.draw_count // 4, K_STAR_DESIGNS[name]
            rates = (
                measure_rates(calibration.simulate_k_star, [(shape, CAPACITY_NOISE)], *options)
                for shape in self.shapes
            )
            yield f"worst shape, {name}", math.nan, min(rates, key=lambda r: r.coverage)

    def _measure_contrasts(self, designs: dict[str, Any], slope: float) -> Iterator[Measurement]:
        for (name, seed_sets), correlation in itertools.product(designs.items(), (0, 0.9)):
            arguments = self.cases, self.draw_count, Design(), seed_sets, correlation
            null, effect = (
                measure_rates(calibration.simulate_contrast, *arguments, s) for s in (0, slope)
            )
            yield f"{name}, correlation {correlation}", null.ok, effect

    def measure_compare(self) -> Iterator[Measurement]:
        return self._measure_contrasts(SEED_SETS, math.log2(1.5))

    def measure_scaling(self) -> Iterator[Measurement]:
        return self._measure_contrasts(SLOPE_SEED_SETS, 0.25)

    def _measure_distances(
        self, simulate: Any, null_shapes: list[Any], shapes: list[Any]
    ) -> Iterator[Measurement]:
        for seed_count, (name, noises) in itertools.product(
            (1, 2, 3, 10), self.distance_noises.items()
        ):
            null, effect = (
                measure_rates(simulate, self.combine(s, noises), self.draw_count, seed_count)
                for s in (null_shapes, shapes)
            )
            yield f"{seed_count} seed{'s' if seed_count > 1 else ''}, {name}", null.ok, effect

    def measure_nearest_step(self) -> Iterator[Measurement]:
        plateaus = list(map(calibration.remove_rise, self.valleys))
        return self._measure_distances(calibration.simulate_nearest_step, plateaus, self.valleys)

    def measure_batch_crossing(self) -> Iterator[Measurement]:
        simulate = calibration.simulate_batch_crossing
        return self._measure_distances(simulate, [np.zeros_like], self.reversals)

    def measure_target_ratio(self) -> Iterator[Measurement]:
        simulate = calibration.simulate_target_ratio
        for target in TARGET_RATIOS:
            null = measure_rates(simulate, self.null_cases, self.draw_count // 4, target)
            outcomes = draw_outcomes(simulate, self.cases, self.draw_count, target)
            outcomes = [o._replace(is_ok=o.high - o.low <= math.log(target)) for o in outcomes]
            yield str(target), null.ok, Rates.from_outcomes(outcomes)
            for name, counts in STOPPING_RANGES.items():
                stopped = [o for o in outcomes if o.seed_count in counts]
                if len(stopped) >= MIN_STOPPING_COUNT:
                    yield f"{target}, {name} seeds", math.nan, Rates.from_outcomes(stopped)


STATISTICS = {
    "k*": Calibration.measure_k_star,
    "compare": Calibration.measure_compare,
    "scaling": Calibration.measure_scaling,
    "t*": Calibration.measure_nearest_step,
    "batch crossing": Calibration.measure_batch_crossing,
    "target_ratio": Calibration.measure_target_ratio,
}


def format_percentage(rate: float) -> str:
    return "" if math.isnan(rate) else f"{rate:.1%}"


def main(draws: int = 1000, half: Literal["fit", "test"] = "test", only: str = "") -> None:
    benchmark = Calibration(("fit", "test").index(half), draws)
    for statistic in (name for name in STATISTICS if only in name):
        rows = []
        for design, false_rate, rates in STATISTICS[statistic](benchmark):
            is_miss = false_rate > MAX_FALSE_RATE or rates.coverage < MIN_COVERAGE
            percentages = map(format_percentage, (false_rate, rates.coverage, rates.ok))
            rows.append([design, *percentages, f"{rates.ratio:.2f}", "miss" if is_miss else ""])
        print_table([statistic, "false ok", "coverage", "power", "high / low", ""], rows)


if __name__ == "__main__":
    typer.run(main)
