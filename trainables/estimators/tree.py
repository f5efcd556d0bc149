"""scikit-learn's greedy regression tree."""

import numpy as np

from trainables.estimators.library_fit import LibraryFit
from trainables.settings import Size
from trainables.tasks.decision_tree import DecisionTree

_RANDOM_STATE = np.random.RandomState()


class Tree(LibraryFit):
    """Each split minimises the labels' variance. `max_depth: null` removes the depth limit."""

    default_task = DecisionTree
    search_space = {"max_depth": [1, 2, 3, 4, 5, 6, None]}

    max_depth: Size | None = 2

    def fit_and_predict(self, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> float:
        from sklearn.tree import DecisionTreeRegressor

        _RANDOM_STATE.seed(0)  # Equal to random_state=0, but allocates no generator per fit.
        tree = DecisionTreeRegressor(max_depth=self.max_depth, random_state=_RANDOM_STATE)
        return float(tree.fit(x, y, check_input=False).tree_.predict(query)[0, 0])
