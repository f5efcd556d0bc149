"""A two-layer ReLU network, trained with Adam or SGD on each prompt's examples."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.keys import Keys
from trainables.problem import Problem
from trainables.settings import AnyCase, Count, Positive, Size
from trainables.tasks.base import Task
from trainables.tasks.linear_regression import LinearRegression
from trainables.tasks.regression import Regression, RegressionPrompts
from trainables.tasks.relu_network import ReluNetwork


class ReluNet(Estimator):
    """sum_i a_i relu(w_i . x), with torch's default initialisation. It predicts 0 at length 0."""

    task_type = Regression
    search_space = {
        "lr": [5e-4, 5e-3, 5e-2, 0.5, 5],
        "hidden": [100, 400],
        "batch_size": [10, 100],
        "optimizer": ["adam", "sgd"],
    }

    hidden: Size = 100
    steps: Count = 5000
    batch_size: Size = 10
    lr: Positive | None = None
    """By default 0.05 on linear functions, and 0.005 on others."""
    bias: bool = False
    optimizer: Annotated[Literal["adam", "sgd"], AnyCase] = "adam"

    @classmethod
    def is_default_for(cls, task: Task, k: float) -> bool:
        return isinstance(task, ReluNetwork)

    def is_slow(self, problem: Problem) -> bool:
        return True

    def get_learning_rate(self, task: Task) -> float:
        return self.lr or (0.05 if isinstance(task, LinearRegression) else 0.005)

    def draw_initial_weights(self, seed: int, d: int) -> tuple[Tensor, Tensor]:
        """Return the layers' weights, (d, hidden) and (hidden,). `bias` appends one row to each."""
        keys = Keys.from_seeds(seed).fork("relu_net")
        inner = 2 * keys.fork("inner").uniform(d + self.bias, self.hidden) - 1
        outer = 2 * keys.fork("outer").uniform(self.hidden + self.bias) - 1
        return inner / math.sqrt(d), outer / math.sqrt(self.hidden)

    def draw_batches(self, seed: int, n: int) -> Tensor:
        """Return the indices of each step's examples, (steps, min(n, batch_size))."""
        scores = Keys.from_seeds(seed).fork("relu_net batches").uniform(self.steps, n)
        return scores.topk(min(n, self.batch_size)).indices

    def predict(
        self, problem: Problem, prompts: RegressionPrompts, lengths: Sequence[int]
    ) -> Tensor:
        from trainables.ops.cpu.relu_fit import fit_and_predict

        weights = self.draw_initial_weights(problem.seed, prompts.x.shape[-1])
        x, queries = prompts.x, prompts.queries
        if self.bias:
            x, queries = (torch.nn.functional.pad(t, (0, 1), value=1.0) for t in (x, queries))
        predictions, lr = torch.zeros(len(x), len(lengths), 1), self.get_learning_rate(problem.task)
        for i, n in enumerate(lengths):
            if n:
                batches = self.draw_batches(problem.seed, n)
                predictions[:, i, 0] = fit_and_predict(
                    x, prompts.y, queries[:, n], weights, batches, lr, self.optimizer == "adam"
                )
        return predictions
