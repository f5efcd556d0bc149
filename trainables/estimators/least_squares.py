"""Minimum-norm least squares."""

import torch
from torch import Tensor

from trainables.estimators.linear_fit import LinearFit
from trainables.tasks.regression import Regression


class LeastSquares(LinearFit):
    """w = pinv(X) y. On noiseless linear functions its risk is 1 - n/d up to n = d, then 0."""

    def fit(self, task: Regression, x: Tensor, y: Tensor) -> Tensor:
        # The inputs are fp32, so singular values below 1e-6 of the largest are rounding error.
        return torch.linalg.lstsq(x, y, rcond=1e-6, driver="gelsy").solution
