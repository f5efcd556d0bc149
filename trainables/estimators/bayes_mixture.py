"""The Bayes estimator for the set of noise levels used in training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.estimators.variable_noise import VariableNoiseEstimator
from trainables.problem import Problem
from trainables.tasks.normal_means import MeansPrompts, NormalMeans


class BayesMixture(VariableNoiseEstimator):
    """The mean of x / (1 + s^2) over the levels s, weighted by the density N(x; 0, (1 + s^2) I)."""

    def predict(self, problem: Problem, prompts: MeansPrompts, lengths: Sequence[int]) -> Tensor:
        task = problem.task
        assert isinstance(task, NormalMeans)
        variances = [1 + level**2 for level in task.noise_levels]
        squared_norms = prompts.x.double().square().sum(-1, keepdim=True)
        log_densities = [task.compute_log_density(squared_norms, v) for v in variances]
        weights = torch.cat(log_densities, -1).softmax(-1)
        return prompts.x * (weights / torch.tensor(variances)).sum(-1, keepdim=True)
