"""The progress of a running sweep at one point in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.progress import format_progress
from orchestrator.store.index import CellStatus
from orchestrator.store.layout import RUNNING

PROGRESS_FILE = f"{RUNNING}/pulse.json"


@dataclass(frozen=True)
class SweepProgress:
    cells: Mapping[CellStatus, int]
    fraction: float
    """The completed fraction of the current stage's work, according to the cost model."""
    seconds_left: float | None
    steps_per_second: float
    """Summed over runs."""
    trials: Sequence[tuple[str, float]]
    """The name and the completed fraction of each running trial."""
    crash_count: int
    gpu_bytes: int
    losses: Mapping[str, float]
    """The mean loss of the running trials, by shape."""
    risks: Mapping[tuple[str, str], float]
    """The mean risk of the cells evaluated so far, by shape and distribution."""
    starting_count: int = 0
    """The running trials that have not finished their first steps, which compile the kernels."""

    def format_throughput(self) -> str:
        if self.starting_count and not self.steps_per_second:
            return "starting trials and compiling their kernels"
        return f"{self.steps_per_second:,.{0 if self.steps_per_second > 100 else 1}f} model-steps/s"

    def format_details(self) -> str:
        errors = [f"{n:,} {s}" for s, n in self.cells.items() if n and s in ("diverged", "failed")]
        done = f"{self.cells['done']:,}/{sum(self.cells.values()):,} cells"
        return ", ".join([done, *errors, self.format_throughput()])

    def to_status_dict(self) -> dict[str, Any]:
        summary = format_progress(self.fraction, self.format_throughput(), self.seconds_left)
        return {"summary": summary, "trials": self.trials}
