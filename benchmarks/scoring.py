"""Measure the CPU time of a model's predictions at every length, with and without a moved query."""

import time
from unittest import mock

import torch
import typer
from workloads import LINEAR

from orchestrator.commands.console import print_table
from trainables.cell import Cell
from trainables.evaluation import ModelBatch, TestSet
from trainables.training.pack import Pack

MODELS = {
    "gpt2 tiny, d = 20": {"size": "tiny"},
    "gpt2 (16, 2, 2), d = 5": {"m": 16, "l": 2, "h": 2, "d": 5},
    "gpt2 (24, 3, 3), rotary, d = 7": {"m": 24, "l": 3, "h": 3, "d": 7, "positions": "rotary"},
    "linear_attention, d = 20": {"model": "linear_attention"},
    "mlp, d = 10": {"model": "mlp", "d": 10},
    "llama (64, 3, 2), d = 10": {"model": "llama", "d": 10},
}


def measure_seconds(cell: Cell, distribution: str, samples: int) -> float:
    """Return the time of the second of two calls, scaled to 1,280 prompts."""
    models = ModelBatch([cell], [Pack([cell]).copy_snapshot(0).weights], "cpu")
    for count in (2, samples):
        start = time.process_time()
        models.predict([TestSet(cell.problem, distribution, count, tuple(cell.task.lengths))])
    return (time.process_time() - start) * 1280 / samples


def main(only: str = "", samples: int = 128) -> None:
    torch.set_num_threads(1)
    rows = []
    for name, settings in ((name, model) for name, model in MODELS.items() if only in name):
        cell = Cell.from_config(LINEAR | settings)
        prior, one_pass = (measure_seconds(cell, d, samples) for d in ("prior", "orthants"))
        with mock.patch.object(ModelBatch, "apply_substituted", return_value=None):
            by_length = measure_seconds(cell, "orthants", samples)
        rows.append([name, prior, one_pass, by_length, f"{by_length / one_pass:.1f}x"])
    print_table(["model", "prior s", "orthants s", "a pass per length s", "speedup"], rows)


if __name__ == "__main__":
    typer.run(main)
