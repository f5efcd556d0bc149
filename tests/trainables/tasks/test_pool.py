import math

import pytest
import torch
from scipy import stats

from trainables.estimators.pool_posterior import compute_posterior_mean
from trainables.keys import Keys
from trainables.problem import Problem
from trainables.tasks.base import Task
from trainables.tasks.pool import Pool

KEYS = Keys.from_seeds(1).numbered(0, 20_000)


def make_pool(size):
    return Pool(Keys.from_seeds(0), torch.tensor(size))


def find_indices(pool, members):
    bits, order = pool.keys.numbered(0, int(pool.sizes)).bits.sort()
    positions = torch.searchsorted(bits, members.bits)
    assert torch.equal(bits[positions], members.bits)
    return order[positions]


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 2.5])
@pytest.mark.parametrize("size", [2, 12])
def test_member_frequencies_follow_zipf_law(exponent, size):
    pool, keys = make_pool(size), Keys.from_seeds(1).numbered(0, 200_000)
    counts = find_indices(pool, pool.draw_members(keys, exponent)).bincount(minlength=size)
    expected = stats.zipfian(exponent, size).pmf(range(1, size + 1)) * 200_000
    assert stats.chisquare(counts, expected).pvalue > 1e-3


def test_zipf_draw_reaches_tail_of_large_pool():
    pool = make_pool(10**5)
    indices = find_indices(pool, pool.draw_members(KEYS, 1.0))
    expected = stats.zipfian(1, 10**5).sf(10**4)
    assert stats.binomtest(int((indices >= 10**4).sum()), len(indices), expected).pvalue > 1e-3


def test_distinct_members_are_uniform_over_ordered_pairs():
    pool = make_pool(4)
    first, second = find_indices(pool, pool.draw_distinct_members(KEYS, 2)).T
    counts = (4 * first + second).bincount(minlength=16).view(4, 4)
    assert not counts.diagonal().any()
    assert stats.chisquare(counts[counts > 0], [20_000 / 12] * 12).pvalue > 1e-3


@pytest.mark.parametrize("exponent", [0, 1])
def test_each_run_of_pack_draws_from_its_pool(exponent):
    seeds, sizes = Keys.from_seeds([3, 4, 5]), torch.tensor([1, 5, 0])
    keys = seeds.fork("prompts").numbered(0, 100).numbered(0, 3)
    members = Pool(seeds, sizes).draw_members(keys, exponent).bits
    assert [len(row.unique()) for row in members] == [1, 5, 300]
    single = Pool(Keys(seeds.bits[1]), sizes[1]).draw_members(Keys(keys.bits[1]), exponent)
    assert torch.equal(members[1], single.bits)


def test_posterior_mean_ignores_impossible_members_and_is_nan_without_any():
    problem = Problem(Task.find("normal_means").parse({}), 3, 0)
    log_likelihoods = torch.tensor([[-math.inf, -2e4, -1e4], 3 * [-math.inf]], dtype=torch.float64)
    values = torch.tensor([1e30, 1e30, 2.0]).view(1, 1, 3, 1)
    means = compute_posterior_mean(problem, 2, lambda *_: (log_likelihoods[:, None], values))
    assert means[0].item() == 2 and means[1].isnan()
