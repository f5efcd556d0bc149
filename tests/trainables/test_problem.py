import math
from dataclasses import replace

import pytest
import torch

from tests.support.torch_states import use_unusual_torch_state
from trainables.cell import Cell
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet
from trainables.problem import Problem
from trainables.tasks.base import Task
from trainables.tasks.linear_regression import LinearRegression
from trainables.tasks.normal_means import NormalMeans


def get_baseline_id(problem, distribution, name="memorization"):
    return Baseline(Estimator.from_spec(name), TestSet(problem, distribution, 8, (1,))).id


def draw_unique(problem, distribution, field):
    return getattr(problem.test_prompts(distribution, range(300)), field).unique(dim=0)


def test_pool_seed_selects_pool_and_seed_selects_test_prompts():
    problem = Problem(NormalMeans(n=3), 4, seed=1, pool_seed=2)
    pool = next(Problem(problem.task, 4, seed=2).pool(4))
    assert torch.equal(next(problem.pool(4)), pool)
    assert torch.equal(draw_unique(problem, "train", "functions"), pool.unique(dim=0))
    default = replace(problem, pool_seed=None)
    assert not torch.equal(next(default.pool(4)), pool)
    assert torch.equal(*(draw_unique(p, "prior", "tokens") for p in (problem, default)))


def test_pool_seed_selects_fixed_pool_of_prompts():
    problems = [Problem(NormalMeans(n=3, prompts=5), 4, seed, pool_seed=7) for seed in (0, 1)]
    assert torch.equal(*(draw_unique(problem, "train", "tokens") for problem in problems))


@pytest.mark.parametrize("distribution", ["train", "validation", "prior", "noise=2"])
def test_baseline_id_changes_only_with_different_pool_seed(distribution):
    problems = [Problem(NormalMeans(), 4, 1, pool_seed) for pool_seed in (None, 1, 0, 2)]
    default, equal, *others = (get_baseline_id(problem, distribution) for problem in problems)
    assert default == equal
    assert len({default, *others}) == 3


@pytest.mark.parametrize("k", [3, math.inf])
def test_validation_prompts_are_held_out_from_fixed_pool_of_prompts(k):
    problem = Problem(LinearRegression(d=2, prompts=20), k, 0)
    training, validation = (draw_unique(problem, d, "tokens") for d in ("train", "validation"))
    assert len(torch.cat([training, validation]).unique(dim=0)) == 20 + 300
    unlimited = replace(problem, task=LinearRegression(d=2))
    assert torch.equal(validation, draw_unique(unlimited, "validation", "tokens"))
    assert problem.sample_identity("validation") == unlimited.sample_identity("validation")


@pytest.mark.parametrize("task_name", Task.built_in())
def test_draws_are_independent_of_torch_state(task_name):
    problem = Cell.from_config({"task": task_name, "k": 3, "prompts": 2}).problem

    def draw_tensors():
        shifts = [name for name in problem.task.shifts if not name.endswith("=")]
        prompts = [problem.test_prompts(name, range(2)) for name in ("train", "prior", *shifts)]
        prompts += problem.generate_training_prompts(1)
        return [*problem.pool(2), *((p.tokens, p.targets) for p in prompts)]

    with use_unusual_torch_state():
        actual = draw_tensors()
    torch.testing.assert_close(actual, draw_tensors(), rtol=0, atol=0)
