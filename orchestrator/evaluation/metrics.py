"""Summaries of per-sample losses."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.store.schema import BLOCK_COUNT


def compute_mean_interval(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over axis 0, and the half-width of its 90% Student's t interval."""
    from scipy.special import stdtrit  # Deferred: `plan` imports this module.

    count = len(values)
    return values.mean(0), float(stdtrit(count - 1, 0.95)) * values.std(0) / math.sqrt(count)


def summarize_risks(losses: Tensor) -> dict[str, Any]:
    """Return the mean, its 90% Student's t interval and the median at each length.

    `losses` has the shape (samples, lengths).
    """
    risk, margin = compute_mean_interval(losses)
    return {
        "risk": risk.tolist(),
        "risk_low": (risk - margin).clamp(min=0).tolist(),
        "risk_high": (risk + margin).tolist(),
        "risk_median": np.median(losses.numpy(), axis=0).tolist(),
    }


def summarize_blocks(values: Tensor) -> dict[str, Any]:
    """Return the mean of `values` (samples, lengths), and its sums over `BLOCK_COUNT` blocks.

    Samples are assigned to blocks round-robin. The sums are scaled so that their mean equals the
    mean of the samples, for any sample count.
    """
    padded = torch.nn.functional.pad(values.T, (0, -len(values) % BLOCK_COUNT))
    blocks = padded.unflatten(1, (-1, BLOCK_COUNT)).sum(1) * (BLOCK_COUNT / len(values))
    return {"mean": values.mean(0).tolist(), "blocks": blocks.tolist()}
