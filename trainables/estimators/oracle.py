"""The Bayes estimator given each prompt's true noise level."""

from collections.abc import Sequence

from torch import Tensor

from trainables.estimators.variable_noise import VariableNoiseEstimator
from trainables.problem import Problem
from trainables.tasks.normal_means import MeansPrompts


class Oracle(VariableNoiseEstimator):
    """x / (1 + noise^2)."""

    sees_the_truth = True

    def predict(self, problem: Problem, prompts: MeansPrompts, lengths: Sequence[int]) -> Tensor:
        return prompts.x / (1 + prompts.noise**2)
