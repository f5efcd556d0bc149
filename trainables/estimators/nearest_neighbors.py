"""Nearest-neighbour regression."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.settings import Size
from trainables.tasks.regression import Regression, RegressionPrompts


class NearestNeighbors(Estimator):
    """The mean label of the nearest min(`neighbors`, n) examples, and 0 at length n = 0."""

    task_type = Regression

    neighbors: Size = 3

    def predict(
        self, problem: Problem, prompts: RegressionPrompts, lengths: Sequence[int]
    ) -> Tensor:
        distances = torch.cdist(prompts.queries[:, list(lengths)].double(), prompts.x.double())
        points = distances.shape[-1]
        distances.masked_fill_(torch.arange(points) >= torch.tensor(lengths)[:, None], math.inf)
        nearest = distances.topk(min(self.neighbors, points), largest=False)
        is_valid = nearest.values.isfinite()
        labels = prompts.y[:, None].take_along_dim(nearest.indices, dim=-1).where(is_valid, 0)
        return labels.sum(-1, keepdim=True) / is_valid.sum(-1, keepdim=True).clamp(min=1)
