"""scikit-learn's Lasso."""

import numpy as np

from trainables.estimators.library_fit import LibraryFit
from trainables.settings import Count, Positive
from trainables.tasks.base import Task
from trainables.tasks.sparse_regression import SparseRegression


class Lasso(LibraryFit):
    """w minimises |y - Xw|^2 / 2n + alpha |w|_1, with no intercept."""

    default_task = SparseRegression
    search_space = {"alpha": [1, 0.1, 0.01, 1e-3, 1e-4]}

    alpha: Positive = 0.01
    max_iter: Count = 100_000

    def search_length(self, task: Task) -> int:
        """Return a quarter of the prompt length. At full length, every small alpha has risk ~0."""
        return task.lengths[len(task.lengths) // 4]

    def fit_and_predict(self, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> float:
        from sklearn.linear_model import enet_path

        _, weights, _ = enet_path(
            np.asfortranarray(x, dtype=np.float64),
            y.astype(np.float64),
            l1_ratio=1.0,
            alphas=[self.alpha],
            precompute=False,
            check_input=False,
            max_iter=self.max_iter,
        )
        return float(query[0] @ weights[:, 0])
