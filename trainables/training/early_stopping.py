"""Early stopping: each run's best weights so far, on validation samples from its pool."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.evaluation import ModelBatch, TestSet, get_cells_per_batch
from trainables.settings import VALIDATION
from trainables.training.state import Snapshot

_BEST, _RISK = "best/", "best_risk"


class EarlyStopper:
    """It retains only weights from multiples of `every`, so snapshots do not change the run."""

    def __init__(self, run: Cell, saved: Mapping[str, Tensor]) -> None:
        assert run.training.early_stopping is not None
        self.run, self.rule = run, run.training.early_stopping
        self.test_set = TestSet(run.problem, VALIDATION, self.rule.samples, tuple(run.task.lengths))
        best = {name.removeprefix(_BEST): t for name, t in saved.items() if name.startswith(_BEST)}
        self.best = Snapshot.from_state_dict(best) if best else None
        self.best_risk = float(saved.get(_RISK, math.inf))

    def to_state_dict(self) -> dict[str, Tensor]:
        best = self.best.to_state_dict() if self.best else {}
        risk = torch.tensor(self.best_risk, dtype=torch.float64)
        return {_BEST + name: tensor for name, tensor in best.items()} | {_RISK: risk}

    def get_next_check(self, step: int) -> int:
        return (step // self.rule.every + 1) * self.rule.every

    def update_best(self, current: Snapshot, risk: float) -> Snapshot:
        """Return the better of `current`, whose validation risk is `risk`, and the best so far."""
        if self.best is not None and not risk < self.best_risk:
            return replace(self.best, steps_trained=current.step)
        if current.step % self.rule.every == 0:
            self.best, self.best_risk = current, risk
        return current

    def has_stopped(self, step: int) -> bool:
        """Patience does not run while a curriculum still makes the task harder."""
        if self.best is None or step % self.rule.every:
            return False
        waiting_since = max(self.best.step, self.run.task.curriculum_end)
        return step - waiting_since >= self.rule.patience * self.rule.every


def compute_validation_risks(
    stoppers: Sequence[EarlyStopper], snapshots: Sequence[Snapshot], device: torch.device | str
) -> list[float]:
    """Return the risk of each snapshot. The runs have one shape, and are scored in batches."""
    pending = []
    pairs = zip(stoppers, snapshots, strict=True)
    for samples, group in itertools.groupby(pairs, lambda pair: pair[0].rule.samples):
        for batch in itertools.batched(
            group, get_cells_per_batch(stoppers[0].run, samples, device)
        ):
            cells, tests, weights = zip(
                *((stopper.run, stopper.test_set, snapshot.weights) for stopper, snapshot in batch),
                strict=True,
            )
            pending.append((tests, ModelBatch(cells, weights, device).predict(tests)))
    return [
        float(test.compute_losses(predictions, targets).mean())
        for tests, results in pending
        for test, predictions, targets in zip(tests, *results.wait(), strict=True)
    ]
