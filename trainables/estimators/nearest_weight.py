"""An oracle bound on the risk of memorising weight vectors (Garg et al., B.7)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.linear_regression import LinearRegression
from trainables.tasks.regression import RegressionPrompts


class NearestWeight(Estimator):
    """Predicts with the pool member nearest to the true w, which is not an input of any model."""

    task_type = LinearRegression
    needs_pool = True
    sees_the_truth = True

    def predict(
        self, problem: Problem, prompts: RegressionPrompts, lengths: Sequence[int]
    ) -> Tensor:
        true_w = prompts.functions
        nearest, min_distances = torch.zeros_like(true_w), torch.full((len(true_w),), math.inf)
        for members in problem.pool(4096):
            # The squared distance minus |true_w|^2, which is the same for every member.
            distances = torch.addmm(members.square().sum(1), true_w, members.T, alpha=-2)
            is_nearer = distances.amin(1) < min_distances
            min_distances[is_nearer], indices = distances[is_nearer].min(1)
            nearest[is_nearer] = members[indices]
        return prompts.queries[:, list(lengths)] @ nearest[..., None]
