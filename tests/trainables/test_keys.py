import math

import pytest
import torch
from scipy import stats

from trainables.keys import Keys
from trainables.ops import cpu, reference
from trainables.problem import Problem
from trainables.tasks.normal_means import NormalMeans


@pytest.mark.parametrize("backend", [cpu, reference])
def test_hash_splitmix64_matches_published_outputs(backend):
    states = torch.arange(1, 4) * (0x9E3779B97F4A7C15 - 2**64)
    outputs = [n % 2**64 for n in backend.hash_splitmix64(states).tolist()]
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_draws_pass_goodness_of_fit_tests():
    keys = Keys.from_seeds(0).numbered(0, 500)
    assert stats.kstest(keys.normal(400).flatten(), "norm").pvalue > 0.001
    assert stats.kstest(keys.fork("u").uniform(400).flatten(), "uniform").pvalue > 0.001
    assert stats.chisquare(keys.fork("i").integers(7, 400).flatten().bincount()).pvalue > 0.001


def test_keys_are_uncorrelated_across_adjacent_seeds_indices_and_purposes():
    seeds = Keys.from_seeds([0, 1, 2])
    streams = [seeds, seeds.fork("a"), seeds.fork("b"), seeds.numbered(0, 3)]
    draws = torch.cat([keys.normal(20_000).flatten(0, -2) for keys in streams])
    assert (torch.corrcoef(draws) - torch.eye(len(draws))).abs().max() < 4.5 / math.sqrt(20_000)


def test_pool_is_prefix_of_larger_pool_and_supplies_training_functions():
    small, large = (torch.cat([*Problem(NormalMeans(), k, 3).pool(chunk=3)]) for k in (4, 16))
    assert torch.equal(small, large[:4])
    functions = Problem(NormalMeans(), 4, 3).test_prompts("train", range(200)).functions
    assert torch.equal(functions.unique(dim=0), small.unique(dim=0))


def test_training_functions_are_distinct_without_pool():
    functions = Problem(NormalMeans(), math.inf, 0).test_prompts("train", range(200)).functions
    assert len(functions.unique(dim=0)) == 200


def test_prompt_depends_only_on_sample_index():
    problem = Problem(NormalMeans(), 2**40, 0)
    tokens = problem.test_prompts("train", range(50)).tokens
    assert torch.equal(tokens[20:30], problem.test_prompts("train", range(20, 30)).tokens)
