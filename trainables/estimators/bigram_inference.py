"""Inference of a Markov chain from its transitions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.base import Prompts
from trainables.tasks.markov_chains import MarkovChains


class BigramInference(Estimator):
    """Proportional to one plus the number of transitions from the current state to each state.

    It is the posterior mean under the prior, given the transitions.
    """

    task_type = MarkovChains

    def predict(self, problem: Problem, prompts: Prompts, lengths: Sequence[int]) -> Tensor:
        visits, states = prompts.tokens, prompts.tokens.argmax(-1)
        samples, state_count = torch.arange(len(visits)), visits.shape[-1]
        matrices, rows = visits.new_ones(len(visits), state_count, state_count), []
        for n in range(max(lengths) + 1):
            if n:
                matrices[samples, states[:, n - 1]] += visits[:, n]
            rows.append(matrices[samples, states[:, n]])
        counts = problem.task.select(torch.stack(rows, 1), lengths)
        return counts / counts.sum(-1, keepdim=True)
