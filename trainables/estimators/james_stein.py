"""Shrinkage by a factor that is estimated from the observation itself."""

from collections.abc import Sequence

from torch import Tensor

from trainables.estimators.variable_noise import VariableNoiseEstimator
from trainables.problem import Problem
from trainables.tasks.normal_means import MeansPrompts


class JamesStein(VariableNoiseEstimator):
    """((n - 2) / |x|^2) x, whose factor is unbiased for 1 / (1 + noise^2).

    Ottlik et al. print one minus this factor, which is correct only at noise 1.
    """

    def predict(self, problem: Problem, prompts: MeansPrompts, lengths: Sequence[int]) -> Tensor:
        x = prompts.x
        return (x.shape[-1] - 2) / x.square().sum(-1, keepdim=True) * x
