"""The Bayes estimator for the training pool."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainables.estimators.pool_posterior import PoolPosterior, compute_posterior_mean
from trainables.problem import Problem
from trainables.tasks.base import Prompts, Task

_INVERSE_TEMPERATURE = 1e8
"""It turns a softmax over errors into their minimum, and retains ties despite rounding."""
_MEMBERS_PER_CHUNK, _PROBE_SAMPLES = 64, range(64)


class Memorization(PoolPosterior):
    """The posterior mean over the pool: sum_i p(prompt | f_i) f_i / sum_i p(prompt | f_i).

    Where every likelihood is 0, it is the mean of the best-fitting members: those with the least
    loss on the preceding labels or, if the prompt hides those, the last ones to be ruled out.
    """

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return type(task).explain is not Task.explain

    def predict(self, problem: Problem, prompts: Prompts, lengths: Sequence[int]) -> Tensor:
        task, sample_count = problem.task, len(prompts.tokens)
        means = compute_posterior_mean(problem, sample_count, lambda f, _: task.explain(f, prompts))
        if means.isnan().any():
            means = means.where(~means.isnan(), _average_best_members(problem, prompts))
        return task.select(means, lengths)


def _average_best_members(problem: Problem, prompts: Prompts) -> Tensor:
    task, labels = problem.task, problem.test_prompts("prior", _PROBE_SAMPLES).labels
    # A label that is the same at every length is the answer, not an example.
    shows_labels = task.needs_causal_model and bool((labels != labels[:, :1]).any())

    def explain(members: Tensor, _: range) -> tuple[Tensor, Tensor]:
        log_likelihoods, predictions = task.explain(members, prompts)
        if shows_labels:
            chunks = predictions.split(_MEMBERS_PER_CHUNK, -2)
            errors = torch.cat([_sum_preceding_losses(task, c, prompts.labels) for c in chunks], -1)
        else:
            errors = log_likelihoods.isneginf().double().cumsum(1)
        is_valid = log_likelihoods < math.inf  # A NaN from `explain` must remain visible.
        return (-_INVERSE_TEMPERATURE * errors).where(is_valid, math.nan), predictions

    return compute_posterior_mean(problem, len(prompts.tokens), explain)


def _sum_preceding_losses(task: Task, predictions: Tensor, labels: Tensor) -> Tensor:
    """Return each member's loss on the labels before each length, (samples, lengths, members)."""
    losses = task.loss(
        *torch.broadcast_tensors(predictions.movedim(-2, 0).double(), labels.double())
    )
    return pad(losses[..., :-1], (1, 0)).cumsum(-1).movedim(0, -1)
