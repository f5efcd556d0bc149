"""Training draws can be captured: they read no tensor on the host, and replay exactly."""

import pytest
import torch

from trainables.cell import Cell
from trainables.keys import Keys
from trainables.problem import draw_from_pool
from trainables.training.pack import Pack

REGRESSION = {"task": "linear_regression", "d": 3, "points": 4, "weight_scale": 2}
CASES = [
    {"task": "markov_chains", "states": 3, "length": 6},
    {"task": "bursty_classification", "d": 3, "labels": 4, "zipf_exponent": 0.5},
    {"task": "bursty_classification", "d": 3, "labels": 4, "burstiness": 0, "prompts": 9},
    REGRESSION | {"prompt_format": "separate_channels", "input_scale": 2},
    REGRESSION | {"prompt_format": "query_only", "input_distribution": "uniform"},
]


def make_cells(settings):
    model = {"m": 8, "l": 1, "h": 2, "batch_size": 4}
    return [Cell.from_config(settings | model | {"k": k}) for k in (5, "inf")]


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_cpu_replay_equals_eager_steps(settings):
    replayed, eager = Pack(make_cells(settings)), Pack(make_cells(settings))
    eager.captured_step.capture = None
    for pack in (replayed, eager):
        pack.train_steps(12)
    assert replayed.captured_step.replay is not None
    assert torch.equal(replayed.weights, eager.weights)


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_draw_runs_on_device_without_values(settings):
    """The meta device fails on a read of a value, and on a CPU tensor among the operands."""
    task, seeds = make_cells(settings)[0].task, Keys.from_seeds([0, 1], "meta")
    sizes = torch.tensor([5, 0], device="meta")
    prompts = draw_from_pool(task, seeds, sizes, seeds.numbered(0, 3))
    assert prompts.tokens.shape == (2, 3, task.layout.length, task.layout.inputs)
