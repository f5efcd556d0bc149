"""Predictions of trained models and baselines on test prompts, and their losses."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.estimators.base import Estimator
from trainables.models.base import Model, Weights
from trainables.models.probes import supports_substitution
from trainables.ops.precision import use_forward_precision
from trainables.ops.transfer import HostCopy
from trainables.problem import Problem, split_distribution
from trainables.settings import compute_digest
from trainables.tasks.base import Prompts, Task

_BASELINE_CHUNK_SIZE = 128
_CPU = torch.device("cpu")


def _split_samples(samples: range, size: int = _BASELINE_CHUNK_SIZE) -> list[range]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@dataclass(frozen=True)
class TestSet:
    """The first `samples` test prompts of a problem, evaluated at `lengths`."""

    __test__ = False  # Prevents pytest from collecting this class.

    problem: Problem
    distribution: str
    samples: int
    lengths: tuple[int, ...]

    def compute_targets(self) -> Tensor:
        chunks = _split_samples(range(self.samples))
        with use_forward_precision("fp32", _CPU):
            targets = [self.problem.test_prompts(self.distribution, c).targets for c in chunks]
        return self.problem.task.select(torch.cat(targets), self.lengths)

    def compute_losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the task's loss divided by its normaliser, with shape (samples, lengths)."""
        return self.problem.task.loss(predictions.double(), targets.double()) / self.normaliser

    def compute_squared_distances(
        self, predictions: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each pair of estimator names and their normalised squared distance.

        The task's loss is not used, because mixture weights need a Euclidean distance.
        """
        for first, second in itertools.combinations(sorted(predictions), 2):
            difference = predictions[first].double() - predictions[second].double()
            yield first, second, difference.square().mean(-1) / self.normaliser

    @property
    def normaliser(self) -> float:
        return self.problem.task.normaliser(*split_distribution(self.distribution))


def _get_max_prompts(model: Model, task: Task, device: torch.device) -> int:
    """Return the prompt limit per forward pass: it fits a CPU's cache, or saturates a GPU."""
    length = task.layout.length
    if device.type == "cpu":
        return max(1, 2**17 // (model.m * length))
    return max(1, 2**25 // (max(4 * model.m, model.h * length) * length))


def get_cells_per_batch(cell: Cell, samples: int, device: torch.device | str) -> int:
    """Return the number of cells with this cell's `PackKey` to put in one `ModelBatch`."""
    cell_count = _get_max_prompts(cell.model, cell.task, torch.device(device)) // samples
    return max(1, cell_count) if cell.model.packs else 1


def _concatenate_prompts(parts: Sequence[Prompts]) -> Prompts:
    """Concatenate along the sample axis. Aliased fields, as in `queries is x`, stay aliased."""
    if len(parts) == 1:
        return parts[0]
    concatenated: dict[int, Tensor] = {}
    changes = {}
    for field in fields(parts[0]):
        values = [getattr(part, field.name) for part in parts]
        if isinstance(values[0], Tensor):
            if id(values[0]) not in concatenated:
                concatenated[id(values[0])] = torch.cat(values)
            changes[field.name] = concatenated[id(values[0])]
    return replace(parts[0], **changes)


class ModelBatch:
    """Trained models with one `PackKey`. They run as one batch, each on a separate test set."""

    def __init__(
        self, cells: Sequence[Cell], weights: Sequence[Weights], device: torch.device | str
    ) -> None:
        self.cells, self.device = cells, torch.device(device)
        self.weights = {
            name: torch.stack([run[name] for run in weights]).to(device, non_blocking=True)
            for name in weights[0]
        }

    def __call__(self, tokens: Tensor) -> Tensor:
        cell, tokens = self.cells[0], tokens.unflatten(0, (len(self.cells), -1))
        return cell.model.forward(self.weights, tokens, cell.task.layout, None).flatten(0, 1)

    def apply_substituted(self, tokens: Tensor, substitutes: Tensor) -> Tensor | None:
        model, layout = self.cells[0].model, self.cells[0].task.layout
        if not supports_substitution(model, layout, tokens.shape[1]):
            return None
        tokens, substitutes = (x.unflatten(0, (len(self.cells), -1)) for x in (tokens, substitutes))
        return model.forward_substituted(self.weights, tokens, substitutes, layout).flatten(0, 1)

    @torch.no_grad()
    def predict(self, test_sets: Sequence[TestSet]) -> HostCopy:
        """Return an asynchronous host copy of the predictions and the targets.

        Each is (cells, samples, lengths, outputs). `test_sets` may differ only in k and seed.
        """
        task, lengths, cell_count = test_sets[0].problem.task, test_sets[0].lengths, len(self.cells)
        chunk_size = max(1, _get_max_prompts(self.cells[0].model, task, self.device) // cell_count)
        predictions, targets = [], []
        for chunk in _split_samples(range(test_sets[0].samples), chunk_size):
            with use_forward_precision("fp32", self.device):
                parts = [
                    t.problem.test_prompts(t.distribution, chunk, self.device) for t in test_sets
                ]
                prompts = _concatenate_prompts(parts)
                predicted = task.predict(self, prompts, lengths)
            predictions.append(predicted.unflatten(0, (cell_count, -1)))
            targets.append(task.select(prompts.targets, lengths).unflatten(0, (cell_count, -1)))
        return HostCopy(torch.cat(predictions, 1), torch.cat(targets, 1))


@dataclass(frozen=True)
class Baseline:
    """One estimator on one test set. All cells with the same `id` share its predictions."""

    estimator: Estimator
    test_set: TestSet

    @property
    def id(self) -> str:
        test, problem = self.test_set, self.test_set.problem
        pool_identity = self.estimator.get_pool_identity(problem)
        test_identity = [problem.sample_identity(test.distribution), test.samples, test.lengths]
        return compute_digest([self.estimator.identity(), pool_identity, *test_identity])

    @property
    def is_slow(self) -> bool:
        return self.estimator.is_slow(self.test_set.problem)

    def split_samples(self) -> list[range]:
        """Return the sample ranges to compute in parallel: a single range unless `is_slow`."""
        samples = range(self.test_set.samples)
        return _split_samples(samples) if self.is_slow else [samples]

    def predict(self, samples: range) -> Tensor:
        with use_forward_precision("fp32", _CPU):
            return torch.cat([self._predict_chunk(chunk) for chunk in _split_samples(samples)])

    def _predict_chunk(self, samples: range) -> Tensor:
        test = self.test_set
        prompts = test.problem.test_prompts(test.distribution, samples)
        predictions = torch.as_tensor(self.estimator.predict(test.problem, prompts, test.lengths))
        expected = (len(samples), len(test.lengths), prompts.targets.shape[-1])
        if predictions.shape != expected:
            raise ValueError(
                f"{self.estimator.name} must predict (samples, lengths, outputs) = {expected}, "
                f"got {tuple(predictions.shape)}"
            )
        return predictions.detach().float()
