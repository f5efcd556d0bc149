"""The constant prediction 0, which approximates an untrained model."""

from collections.abc import Sequence

from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.base import Prompts, Task
from trainables.tasks.normal_means import NormalMeans
from trainables.tasks.regression import Regression


class Zero(Estimator):
    """The prior mean. A transition from it along `epochs` ends a run's initial loss plateau."""

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return isinstance(task, NormalMeans | Regression)

    @classmethod
    def is_default_for(cls, task: Task, k: float) -> bool:
        return False

    def predict(self, problem: Problem, prompts: Prompts, lengths: Sequence[int]) -> Tensor:
        samples, _, outputs = prompts.targets.shape
        return prompts.targets.new_zeros(samples, len(lengths), outputs)
