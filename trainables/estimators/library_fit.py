"""The base class of estimators that fit a regressor once per prompt and length."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.base import Task
from trainables.tasks.regression import Regression, RegressionPrompts


class LibraryFit(Estimator):
    """An estimator that calls `fit_and_predict`, and predicts 0 at length 0."""

    task_type = Regression
    default_task: ClassVar[type[Task]]
    uses_input_signs: ClassVar[bool] = False

    @classmethod
    def is_default_for(cls, task: Task, k: float) -> bool:
        return isinstance(task, cls.default_task)

    def is_slow(self, problem: Problem) -> bool:
        return True

    @abstractmethod
    def fit_and_predict(self, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> float:
        """Fit `x` (n, d) to `y` (n,), and return the prediction at `query` (1, d). All are fp32."""

    def predict(
        self, problem: Problem, prompts: RegressionPrompts, lengths: Sequence[int]
    ) -> Tensor:
        import sklearn

        inputs = [(t.sign() if self.uses_input_signs else t) for t in (prompts.x, prompts.queries)]
        arrays = [tensor.contiguous().numpy() for tensor in (*inputs, prompts.y)]
        # On a few dozen examples, scikit-learn's validation takes longer than its fit.
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            predictions = [
                [
                    self.fit_and_predict(x[:n], y[:n], queries[n, None]) if n else 0.0
                    for n in lengths
                ]
                for x, queries, y in zip(*arrays, strict=True)
            ]
        return torch.tensor(predictions)[..., None]
