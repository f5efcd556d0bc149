"""The messages between the driver and a trial: pack specs, pause requests and progress reports.

Pack specs go through the store, because Tune keeps each trial's config in memory and copies it
often.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from orchestrator.eval_spec import EvalSpec
from orchestrator.grid.expansion import CellRequest
from orchestrator.planning.plan import RunSegment
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import RUNNING
from orchestrator.store.schema import MODEL
from trainables.cell import Cell
from trainables.checks.fingerprint import Probe
from trainables.checks.fingerprint_cache import Expectation, FingerprintCache


def _get_spec_path(number: int) -> str:
    return f"{RUNNING}/pack-{number}.json"


def _get_pause_path(number: int) -> str:
    return f"{RUNNING}/pause-{number}"


def write_pack_spec(
    store: Store,
    number: int,
    segments: Sequence[RunSegment],
    expectations: Sequence[Expectation] = (),
) -> None:
    """`expectations` are the driver's fingerprints, for a trial in another process."""
    entries = [
        ([(r.cell.config, r.eval_spec.text) for r in s.requests], s.start_step, s.stop_step)
        for s in segments
    ]
    checks = [(p.subject.kind, p.to_dict(), code, outputs) for p, code, outputs in expectations]
    store.remove(_get_pause_path(number))  # An earlier stage has used this number.
    store.write(_get_spec_path(number), json.dumps([entries, checks]).encode(), is_durable=False)


def read_pack_spec(store: Store, number: int, fingerprints: FingerprintCache) -> list[RunSegment]:
    """Return the segments, or raise `PlugInMismatchError` if the driver has other plug-ins."""
    store.verify_lease()  # Raises on a node that does not share the store.
    entries, checks = json.loads(store.read(_get_spec_path(number)))
    store.remove(_get_spec_path(number))
    fingerprints.verify_expectations(
        [Expectation(Probe.from_dict(kind, values), *rest) for kind, values, *rest in checks]
    )
    return [
        RunSegment([CellRequest(Cell.from_config(c), EvalSpec.parse(s)) for c, s in cells], *steps)
        for cells, *steps in entries
    ]


def request_pause(store: Store, number: int) -> None:
    store.write(_get_pause_path(number), b"", is_durable=False)


def is_pause_requested(store: Store, number: int) -> bool:
    return store.exists(_get_pause_path(number))


TrialOutcome = Literal["done", "paused", "failed", "interrupted", "out of memory", "store error"]


@dataclass
class TrialProgress:
    fraction: float = 0.0
    seconds: float = 0.0
    """Measured from the end of the first chunk of steps, which includes loading the kernels."""
    training_seconds: float = 0.0
    """The part of `seconds` in which the trial's thread executed training steps."""
    steps: int = 0
    """Summed over runs."""
    loss: float | None = None
    risks: dict[str, float] = field(default_factory=dict)
    """For each distribution, the model's mean risk over the `cell_count` evaluated cells."""
    cell_count: int = 0
    gpu_bytes: int = 0
    """Of the whole process, so only one of a trial's packs reports it."""
    is_eager: bool = False
    """Whether a warm-up has failed to capture the step."""
    outcome: TrialOutcome | None = None
    cause: str = ""

    def add_cell(self, metrics: pa.Table) -> None:
        columns = metrics.select(["estimator", "distribution", "risk"]).to_pydict().values()
        model_risks, means = defaultdict(list), dict(self.risks)
        for estimator, distribution, risk in zip(*columns, strict=True):
            if estimator == MODEL:
                model_risks[distribution].append(risk)
        self.cell_count += 1
        for distribution, risks in model_risks.items():
            mean = means.get(distribution, 0.0)
            means[distribution] = mean + (sum(risks) / len(risks) - mean) / self.cell_count
        self.risks = means
