"""Baseline predictions: computed once, cached in the store, and shared by every cell."""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from orchestrator.errors import MissingFileError, SweepError
from orchestrator.grid.expansion import CellRequest
from orchestrator.progress import Progress
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import BASELINES, get_tensor_path, list_stored_keys
from orchestrator.store.tensors import load_tensors, save_tensors
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet

log = logging.getLogger(__name__)


class BaselineError(SweepError):
    def __init__(self, baseline: Baseline, cause: str) -> None:
        super().__init__(f"baseline {baseline.estimator.label} failed:\n{cause}")
        self.baseline, self.cause = baseline, cause


def build_test_sets(request: CellRequest) -> Iterator[tuple[TestSet, list[Baseline]]]:
    eval_spec, task = request.eval_spec, request.cell.task
    for distribution, lengths in eval_spec.lengths.items():
        problem = replace(request.cell.problem, task=task.with_max_examples(lengths[-1]))
        test_set = TestSet(problem, distribution, eval_spec.samples, tuple(lengths))
        specs = (entry["spec"] for entry in eval_spec.baselines[distribution].values())
        yield test_set, [Baseline(Estimator.from_spec(spec), test_set) for spec in specs]


def deduplicate_by_problem(requests: Iterable[CellRequest]) -> list[CellRequest]:
    return list({(r.cell.problem, r.eval_spec): r for r in requests}.values())


def list_baselines(requests: Iterable[CellRequest]) -> list[Baseline]:
    test_sets = (pair for r in deduplicate_by_problem(requests) for pair in build_test_sets(r))
    return [baseline for _, baselines in test_sets for baseline in baselines]


def find_missing_baselines(baselines: Sequence[Baseline], store: Store) -> list[Baseline]:
    stored_ids = list_stored_keys(store, BASELINES) if baselines else ()
    return list({b.id: b for b in baselines if b.id not in stored_ids}.values())


@contextmanager
def use_one_thread() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def predict_baseline(baseline: Baseline, samples: range) -> Tensor:
    """Predict `samples` on one thread, so that the result is independent of the core count."""
    try:
        with use_one_thread():
            return baseline.predict(samples)
    except Exception:
        raise BaselineError(baseline, traceback.format_exc()) from None


ComputedBaselines = Iterator[tuple[Baseline, list[Tensor]]]
"""Each baseline, with the predictions for each of its parts."""


def compute_locally(baselines: Iterable[Baseline]) -> ComputedBaselines:
    for baseline in baselines:
        yield baseline, [predict_baseline(baseline, part) for part in baseline.split_samples()]


_reported_baselines: set[tuple[str, str, str]] = set()


def _report_invalid_predictions(store: Store, baseline: Baseline, predictions: Tensor) -> None:
    """Warn of values that are not finite, once per store, task and estimator in a process."""
    test, label = baseline.test_set, baseline.estimator.label
    key = str(store), test.problem.task.name, label
    if key not in _reported_baselines and not (is_finite := predictions.isfinite()).all():
        _reported_baselines.add(key)
        log.warning(
            "Baseline %s is NaN or infinite in %d of %d predictions for %s on %s with k = %g. "
            "The risks and transitions that use them are undefined.",
            *(label, int((~is_finite.all(-1)).sum()), predictions.shape[:-1].numel()),
            *(test.problem.task.name, test.distribution, test.problem.k),
        )


def _save_predictions(store: Store, baseline: Baseline, parts: list[Tensor]) -> Tensor:
    predictions = torch.cat(parts)
    _report_invalid_predictions(store, baseline, predictions)
    name = get_tensor_path(BASELINES, baseline.id)
    # `load_predictions` recomputes a file that a power failure has corrupted.
    save_tensors(store, name, {"predictions": predictions}, is_durable=baseline.is_slow)
    return predictions


def save_missing_baselines(
    store: Store,
    baselines: Sequence[Baseline],
    compute: Callable[[list[Baseline]], ComputedBaselines],
) -> None:
    """Compute and store the predictions of the `baselines` that are not in the store."""
    missing = find_missing_baselines(baselines, store)
    with Progress() as progress:
        for count, (baseline, parts) in enumerate(compute(missing), start=1):
            _save_predictions(store, baseline, parts)
            progress.show(count / len(missing), f"{count:,}/{len(missing):,} baselines")


def load_predictions(store: Store, baseline: Baseline) -> Tensor:
    """Return the stored predictions, recomputing them if their file is corrupt or missing."""
    try:
        predictions = load_tensors(store, get_tensor_path(BASELINES, baseline.id))["predictions"]
    except MissingFileError:
        return _save_predictions(store, *next(compute_locally([baseline])))
    _report_invalid_predictions(store, baseline, predictions)
    return predictions
