"""The best linear estimator for normal means drawn from the prior."""

from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.normal_means import MeansPrompts, NormalMeans


class Shrinkage(Estimator):
    """x / (1 + v), where v is the mean variance of the training noise. Its risk is v / (1 + v)."""

    task_type = NormalMeans

    def predict(self, problem: Problem, prompts: MeansPrompts, lengths: Sequence[int]) -> Tensor:
        assert isinstance(problem.task, NormalMeans)
        return prompts.x / (1 + fmean(level**2 for level in problem.task.noise_levels))
