"""Replaces the trained model with a fake of known behaviour, to test evaluation and analysis."""

import torch

from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, ModelBatch
from trainables.ops.transfer import HostCopy
from trainables.training.step_capture import CapturedStep


def patch_mixture_model(monkeypatch, get_weight, between=None, noise=0.0):
    """Patch models to predict w * first + (1 - w) * second + noise, with w = get_weight(config)."""

    def predict_cell(test, cell):
        first, second = (
            Baseline(Estimator.from_spec(name), test).predict(range(test.samples))
            for name in between or cell.task.between
        )
        mixed = torch.lerp(second, first, get_weight(cell.config))
        return mixed + noise * torch.randn_like(mixed), test.compute_targets()

    def predict(models, tests):
        outputs = zip(*map(predict_cell, tests, models.cells), strict=True)
        return HostCopy(*map(torch.stack, outputs))

    torch.manual_seed(0)
    monkeypatch.setattr(ModelBatch, "predict", predict)
    monkeypatch.setattr(CapturedStep, "run", lambda *_: None)


def compute_memorization_weight(k_star, k, steepness=3):
    return 1 / (1 + (k / k_star) ** steepness)
