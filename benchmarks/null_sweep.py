"""Measures the false `ok` rates on a real sweep in which the batch size has no effect.

The store has two nearly equal batch sizes and many seeds. Every subset of the seeds is one draw.
"""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import typer

from orchestrator.analysis.batch_crossings import build_batch_crossing_rows
from orchestrator.analysis.curves import find_curves
from orchestrator.analysis.families import compute_contrast, group_families
from orchestrator.analysis.inputs import AnalysisInputs
from orchestrator.analysis.transitions import estimate_primary_transitions
from orchestrator.commands.console import print_table
from orchestrator.store.layout import open_store


def find_effects(inputs: AnalysisInputs) -> tuple[list[bool], list[bool]]:
    """Return whether each batch crossing is `ok`, and whether each ratio of k* is significant."""
    curves = find_curves(inputs)
    crossings = [row["status"] == "ok" for row in build_batch_crossing_rows(inputs, curves)]
    estimates = estimate_primary_transitions(inputs, curves)
    accepted = (estimate for estimate in estimates if estimate.transition.overall.status == "ok")
    families = group_families(accepted, lambda estimate: estimate.curve, "batch_size").values()
    pairs = ([estimate.transition for _, estimate in members] for members in families)
    return crossings, [compute_contrast(pair, [-1, 1]).is_significant for pair in pairs]


def main(store: Path) -> None:
    inputs = replace(AnalysisInputs.read(open_store(store)), requested_specs={}, unscored_cells=[])
    seeds, rows = [json.loads(row["config"])["seed"] for row in inputs.cells], []
    for seed_count in (1, 2, 3):
        crossings, ratios = [], []
        for subset in itertools.combinations(sorted(set(seeds)), seed_count):
            cells = [row for row, seed in zip(inputs.cells, seeds, strict=True) if seed in subset]
            new_crossings, new_ratios = find_effects(replace(inputs, cells=cells))
            crossings += new_crossings
            ratios += new_ratios
        rows.append(
            [seed_count, *(f"{sum(flags)} of {len(flags)}" for flags in (crossings, ratios))]
        )
    print_table(["seeds", "batch crossings that are ok", "ratios that are significant"], rows)


if __name__ == "__main__":
    typer.run(main)
