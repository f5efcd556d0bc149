"""Runs a metric on a model, isolated from training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.evaluation import TestSet
from trainables.metrics.base import Metric
from trainables.models.base import Weights
from trainables.models.vectorization import use_seed
from trainables.ops.precision import use_forward_precision
from trainables.trained_model import TrainedModel


def measure_model(
    metric: Metric, cell: Cell, weights: Weights, test_set: TestSet, device: torch.device
) -> dict[str, Tensor]:
    """Return the float64 values by name. Each is (), (samples,) or (samples, scored lengths)."""
    if type(metric).measure is Metric.measure:
        return {}
    problem, sample_count = test_set.problem, min(test_set.samples, metric.max_samples)
    model = TrainedModel(cell, {name: value.clone() for name, value in weights.items()}).to(device)
    with use_seed(problem.seed, device), torch.enable_grad(), use_forward_precision("fp32", device):
        prompts = problem.test_prompts(test_set.distribution, range(sample_count), device)
        result = metric.measure(model.requires_grad_(), prompts)
    values, shape = {}, (sample_count, len(problem.task.lengths))
    for name, raw_value in (
        result if isinstance(result, Mapping) else {metric.name: result}
    ).items():
        value = torch.as_tensor(raw_value, dtype=torch.float64).detach().cpu()
        if value.shape != shape[: value.ndim]:
            expected = f"a number, or the shape {shape[:1]} or {shape}"
            raise ValueError(f"{metric.name} must return {expected}, got {tuple(value.shape)}")
        if value.ndim == 2:
            value = problem.task.select(value[..., None], test_set.lengths)[..., 0]
        values[str(name)] = value
    if not values:
        raise ValueError(f"{metric.name} must return at least one value")
    return values
