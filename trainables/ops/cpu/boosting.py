"""Gradient-boosted regression trees with exact greedy splits (Chen and Guestrin, Algorithm 1).

The regularisation is XGBoost's default. Splits often tie on a few examples, so the rounding is
XGBoost's too: sums are fp64, and weights, gains and predictions are fp32.
"""

from typing import Any

import numpy as np

from trainables.ops.cpu.jit import kernel

_MIN_GAIN = np.float32(1e-6)
_MARGIN = 1 - 1e-5
"""A split's gain is computed only if its fp64 estimate exceeds this multiple of the best one."""


@kernel
def _compute_weight(total: float, count: int) -> Any:
    """Return a leaf's value, given the sum and the number of its residuals."""
    return np.float32(total / (count + 1))


@kernel
def _compute_gain(total: float, count: int) -> Any:
    weight = _compute_weight(total, count)
    return np.float32(2 * total * weight - (count + 1.0) * (weight * weight))


@kernel
def _find_splits(
    values: Any, order: Any, residuals: Any, nodes: Any, totals: Any, counts: Any
) -> tuple[Any, Any]:
    """Return each node's best coordinate, or -1, and its threshold. The first of a tie wins."""
    coordinates, thresholds = np.full(len(totals), -1), np.zeros(len(totals), np.float32)
    best_gains, bounds = np.full(len(totals), _MIN_GAIN), totals**2 / (counts + 1) * _MARGIN
    right_totals, right_counts, previous = totals.copy(), counts.copy(), thresholds.copy()
    inverses = 1 / np.arange(1, len(residuals) + 2)
    for coordinate in range(len(order)):
        right_totals[:], right_counts[:] = 0, 0
        for rank in range(len(residuals)):
            example, value = order[coordinate, rank], values[coordinate, rank]
            node = nodes[example]
            right, right_count = right_totals[node], right_counts[node]
            left, left_count = totals[node] - right, counts[node] - right_count
            estimate = left**2 * inverses[left_count] + right**2 * inverses[right_count]
            if (estimate > bounds[node]) & (right_count > 0) & (value != previous[node]):
                gain = _compute_gain(left, left_count) + _compute_gain(right, right_count)
                gain -= _compute_gain(totals[node], counts[node])
                if best_gains[node] < gain < np.inf:
                    best_gains[node], bounds[node] = gain, estimate * _MARGIN
                    middle = (value + previous[node]) * np.float32(0.5)
                    coordinates[node] = coordinate
                    thresholds[node] = middle if middle > value else previous[node]
            right_totals[node], right_counts[node] = right + residuals[example], right_count + 1
            previous[node] = value
    return coordinates, thresholds


@kernel
def _boost(
    x: Any,
    y: Any,
    values: Any,
    order: Any,
    predictions: Any,
    tree_count: int,
    max_depth: int,
    rate: Any,
) -> None:
    """Add `tree_count` trees to `predictions`. Rows of `x` beyond `len(y)` are only predicted."""
    residuals = np.zeros(len(y))
    for _ in range(tree_count):
        for i in range(len(y)):
            residuals[i] = y[i] - predictions[i]
        nodes, node_count = np.zeros(len(x), np.uint32), 1
        for depth in range(max_depth + 1):
            totals, counts = np.zeros(node_count), np.zeros(node_count, np.uint64)
            for i in range(len(y)):
                totals[nodes[i]] += residuals[i]
                counts[nodes[i]] += 1
            if depth == max_depth:
                break
            coordinates, thresholds = _find_splits(values, order, residuals, nodes, totals, counts)
            # A left child keeps its parent's index, and right children are appended.
            right_children = node_count - 1 + np.cumsum(coordinates >= 0)
            if right_children[-1] < node_count:
                break
            for i, node in enumerate(nodes):
                if coordinates[node] >= 0 and x[i, coordinates[node]] >= thresholds[node]:
                    nodes[i] = right_children[node]
            node_count = right_children[-1] + 1
        for i, node in enumerate(nodes):
            predictions[i] += _compute_weight(totals[node], counts[node]) * rate


def fit_and_predict(
    x: np.ndarray, y: np.ndarray, query: np.ndarray, tree_count: int, max_depth: int, rate: float
) -> float:
    """Fit `x` (n, d) to `y` (n,), and return the prediction at `query` (1, d). All are fp32."""
    order = np.ascontiguousarray(np.argsort(-x.T), np.uint32)
    values = np.ascontiguousarray(np.take_along_axis(x.T, order, 1))
    mean = (y.astype(np.float64) / len(y)).cumsum()[-1]  # XGBoost's order of operations.
    points, predictions = np.vstack([x, query]), np.full(len(x) + 1, mean, np.float32)
    _boost(points, y, values, order, predictions, tree_count, max_depth, np.float32(rate))
    return float(predictions[-1])
