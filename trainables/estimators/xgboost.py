"""XGBoost's boosted trees."""

from typing import Literal

import numpy as np

from trainables.estimators.library_fit import LibraryFit
from trainables.settings import Positive, Size
from trainables.tasks.decision_tree import DecisionTree


class XGBoost(LibraryFit):
    default_task = DecisionTree
    search_space = {
        "n_estimators": [1, 2, 5, 10, 50, 100, 200, 400],
        "learning_rate": [0.001, 0.01, 0.1, 0.3, 0.6, 1, 3],
        "max_depth": [1, 2, 3, 4, 6, 10, 16],
    }

    n_estimators: Size = 50
    max_depth: Size = 4
    learning_rate: Positive = 0.1
    tree_method: Literal["exact", "hist"] = "exact"
    """`hist` is slower and gains nothing when there are fewer examples than bins."""

    def fit_and_predict(self, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> float:
        if self.tree_method == "exact":  # The kernel gives the library's predictions, faster.
            from trainables.ops.cpu.boosting import fit_and_predict

            return fit_and_predict(
                x, y, query, self.n_estimators, self.max_depth, self.learning_rate
            )
        import xgboost

        examples = xgboost.DMatrix(x, y, nthread=1)
        settings = self.model_dump(exclude={"n_estimators"}) | {"nthread": 1}
        booster = xgboost.Booster(settings, [examples])
        for iteration in range(self.n_estimators):
            booster.update(examples, iteration)
        return float(booster.inplace_predict(query)[0])
