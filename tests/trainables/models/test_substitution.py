"""Scoring of the shifts that move the query, against one forward pass per prompt length."""

from unittest import mock

import pytest
import torch
from torch import nn

from trainables.cell import Cell
from trainables.evaluation import ModelBatch, TestSet
from trainables.models.module import ModuleModel
from trainables.problem import Problem
from trainables.trained_model import TrainedModel
from trainables.training.pack import Pack

SMALL = {"task": "linear_regression", "d": 8, "points": 10, "m": 8, "l": 2, "h": 2}


class WeakLeak(nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens + 1e-3 * tokens.cumsum(1))


class WeakLeakModel(ModuleModel):
    def build(self, layout):
        return WeakLeak(layout.inputs, layout.outputs)


def assert_scores_match_prefixes(settings, distribution, lengths):
    """Compare two cells with `TrainedModel`, and return the count of ordinary forward passes."""
    torch.manual_seed(0)
    cells = [Cell.from_config(SMALL | settings | {"seed": seed}) for seed in range(2)]
    initial = [Pack([cell]).copy_snapshot(0).weights for cell in cells]
    weights = [{name: w + 0.2 * torch.randn_like(w) for name, w in run.items()} for run in initial]
    task = cells[0].task.with_max_examples(max(lengths))
    tests = [TestSet(Problem(task, 4, seed), distribution, 5, tuple(lengths)) for seed in range(2)]
    with mock.patch.object(
        ModelBatch, "__call__", autospec=True, side_effect=ModelBatch.__call__
    ) as forward:
        predictions, _ = ModelBatch(cells, weights, "cpu").predict(tests).wait()
    for cell, run_weights, test, actual in zip(cells, weights, tests, predictions, strict=True):
        model, prompts = (
            TrainedModel(cell, run_weights),
            test.problem.test_prompts(distribution, range(5)),
        )
        for index, n in enumerate(lengths):
            x = torch.cat([prompts.x[:, :n], prompts.queries[:, n, None]], 1)
            expected = model(task.tokens(x, prompts.y[:, : n + 1]))[:, n]
            torch.testing.assert_close(actual[:, index], expected, atol=2e-5, rtol=1e-4)
    return forward.call_count


@pytest.mark.parametrize(
    ("settings", "distribution", "lengths"),
    [
        ({}, "orthants", range(10)),
        ({"m": 12, "h": 3, "mlp_ratio": 0}, "orthogonal_query", range(8)),
        ({"positions": "rotary"}, "scale_query=2", range(1, 20, 3)),
        ({"prompt_format": "separate_channels", "dropout": 0.1}, "repeated_query", range(1, 10)),
        ({"model": "linear_attention", "l": 1}, "orthants", range(10)),
        ({"model": "linear_attention"}, "scale_query=0.5", range(10)),
        ({"model": "mlp"}, "orthogonal_query", range(8)),
        ({"model": "llama"}, "orthants", range(10)),
        ({"model": "llama", "backbone": {"num_key_value_heads": 1}}, "orthants", range(10)),
    ],
    ids=str,
)
def test_shifted_queries_are_scored_in_one_pass(settings, distribution, lengths):
    assert assert_scores_match_prefixes(settings, distribution, lengths) == 0


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"model": "mistral", "backbone": {"sliding_window": 4}}, range(10)),
        ({"model": f"{__name__}:WeakLeakModel"}, range(10)),
        ({}, [2, 9]),
    ],
    ids=str,
)
def test_other_token_mixing_or_few_lengths_take_one_pass_per_length(settings, lengths):
    assert assert_scores_match_prefixes(settings, "orthants", lengths) == len(lengths)
