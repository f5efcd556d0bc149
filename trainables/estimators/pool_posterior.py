"""The posterior mean over a pool, which every retrieving estimator computes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.base import Task

_MAX_FLOATS_PER_CHUNK = 2**21
_MIN_LOG_LIKELIHOOD = -1e300
_MIN_LOG_WEIGHT = -300
"""Smaller weights cannot affect an fp32 result, and their underflow makes `exp` slow."""


class PoolPosterior(Estimator):
    """An estimator that weights each pool member by its likelihood."""

    needs_pool = True

    @classmethod
    def is_default_for(cls, task: Task, k: float) -> bool:
        return cls.applies_to(task) and k <= 2**20

    def is_slow(self, problem: Problem) -> bool:
        return problem.k * len(problem.task.lengths) > 10_000


def compute_posterior_mean(
    problem: Problem, sample_count: int, explain: Callable[[Tensor, range], tuple[Tensor, Tensor]]
) -> Tensor:
    """Return the weighted mean of the members' values, (samples, prompt lengths, values).

    `explain` receives members and their indices, and returns what `Task.explain` does. The mean is
    an online softmax over chunks of the pool, so memory use does not grow with k.
    """
    lengths, parameter_count = problem.task.lengths, next(problem.pool(1)).shape[-1]
    old_max = torch.full((sample_count, len(lengths), 1), -math.inf, dtype=torch.float64)
    total_weight, weighted_sum = torch.zeros_like(old_max), torch.zeros_like(old_max)
    chunk_size = max(1, _MAX_FLOATS_PER_CHUNK // max(sample_count * lengths.stop, parameter_count))
    for chunk_index, members in enumerate(problem.pool(chunk_size)):
        start = chunk_index * chunk_size
        log_likelihoods, values = explain(members, range(start, start + len(members)))
        # The clamp avoids inf - inf if every member of a chunk has likelihood 0.
        new_max = old_max.maximum(log_likelihoods.amax(-1, keepdim=True))
        new_max = new_max.clamp(min=_MIN_LOG_LIKELIHOOD)
        weights = (log_likelihoods - new_max).clamp_(min=_MIN_LOG_WEIGHT).exp_()
        rescale = (old_max - new_max).exp_()
        total_weight = total_weight * rescale + weights.sum(-1, keepdim=True)
        chunk_sum = torch.einsum("slk,slko->slo", weights, values.double())
        weighted_sum = weighted_sum * rescale + chunk_sum
        old_max = new_max
    return (weighted_sum / total_weight).where(old_max > _MIN_LOG_LIKELIHOOD, math.nan)
