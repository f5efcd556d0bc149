"""Single-prompt reference implementations of the baselines, in numpy, scikit-learn and XGBoost.

Tests compare the built-in estimators with these, and `benchmarks/baselines.py` times both.
"""

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import Lasso, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor


def _train_network(estimator, problem, x, y, query):
    inner, outer = estimator.draw_initial_weights(problem.seed, x.shape[1])
    d, hidden, bias = x.shape[1], estimator.hidden, estimator.bias
    first, second = torch.nn.Linear(d, hidden, bias), torch.nn.Linear(hidden, 1, bias)
    first.weight.data, second.weight.data = inner[:d].T.contiguous(), outer[None, :hidden]
    if bias:
        first.bias.data, second.bias.data = inner[d], outer[hidden:]
    network = torch.nn.Sequential(first, torch.nn.ReLU(), second)
    optimizer_type = torch.optim.Adam if estimator.optimizer == "adam" else torch.optim.SGD
    optimizer = optimizer_type(network.parameters(), lr=estimator.get_learning_rate(problem.task))
    x, y, query = (torch.tensor(values, dtype=torch.float32) for values in (x, y, query))
    for batch in estimator.draw_batches(problem.seed, len(x)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(x[batch])[:, 0], y[batch]).backward()
        optimizer.step()
    return network(query).item()


def _compute_posterior_mean(task, pool, x, y, query):
    points = torch.tensor(np.vstack([x, query]), dtype=torch.float32)
    values = task.evaluate(torch.from_numpy(pool), points).double().numpy()
    squared_errors = ((values[:, :-1] - y) ** 2).sum(1)
    if task.noise == 0:
        is_minimal = np.isclose(squared_errors, squared_errors.min(), rtol=0, atol=1e-10)
        return values[is_minimal, -1].mean()
    return softmax(-squared_errors / (2 * task.noise**2)) @ values[:, -1]


def _predict_query(estimator, problem, pool, true_w, x, y, query):
    name, task = estimator.name, problem.task
    if name == "memorization":
        return _compute_posterior_mean(task, pool, x, y, query)
    if name == "nearest_weight":
        return pool[((pool - true_w) ** 2).sum(1).argmin()] @ query
    if len(x) == 0:
        return 0.0
    if name.endswith("_sign"):
        name, x, query = name.removesuffix("_sign"), np.sign(x), np.sign(query)
    match name:
        case "least_squares":
            return np.linalg.lstsq(x, y, rcond=1e-6)[0] @ query
        case "averaging":
            return (x * y[:, None]).mean(0) @ query
        case "relu_net":
            return _train_network(estimator, problem, x, y, query)
        case "ridge":
            model = Ridge(estimator.penalty or task.noise**2, fit_intercept=False)
        case "nearest_neighbors":
            model = KNeighborsRegressor(min(estimator.neighbors, len(x)))
        case "lasso":
            model = Lasso(estimator.alpha, fit_intercept=False, max_iter=estimator.max_iter)
        case "tree":
            model = DecisionTreeRegressor(max_depth=estimator.max_depth, random_state=0)
        case "xgboost":
            model = XGBRegressor(**estimator.model_dump(), n_jobs=1)
    return model.fit(x, y).predict(query[None])[0]


def predict_reference(estimator, problem, prompts, lengths):
    """Return predictions of shape (samples, lengths), computed one at a time."""
    pool = next(problem.pool(int(problem.k))).numpy() if estimator.needs_pool else None
    tensors = prompts.functions, prompts.x, prompts.y, prompts.queries
    arrays = (tensor.double().numpy() for tensor in tensors)
    return np.array(
        [
            [_predict_query(estimator, problem, pool, w, x[:n], y[:n], queries[n]) for n in lengths]
            for w, x, y, queries in zip(*arrays, strict=True)
        ]
    )
