"""Defines a stage of a sweep, whose requests may depend on the results of earlier stages.

A stage is a deterministic function of the grid and of those results. A restarted sweep therefore
replays the stages that are complete in the store without training, and resumes at the next one.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.grid.expansion import CellRequest
from trainables.evaluation import Baseline


@dataclass(frozen=True)
class Stage:
    """A batch of work whose results must be stored before the next stage is generated."""

    title: str
    requests: Sequence[CellRequest] = ()
    baselines: Sequence[Baseline] = ()
    search_results: Sequence[dict[str, Any]] = ()
    """Rows for the `searches` table."""


SearchStages = Generator[Stage, None, list[CellRequest]]
"""Yields a search's stages, and returns the grid's requests with the chosen hyperparameters."""
