"""`iclsweep status`: prints a sweep's status, or polls the store until the sweep ends."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.live import Live
from rich.text import Text

from orchestrator.errors import MissingFileError
from orchestrator.execution.sweep_progress import PROGRESS_FILE
from orchestrator.periodic import generate_intervals
from orchestrator.progress import LOG_INTERVAL_SECONDS
from orchestrator.store import lease
from orchestrator.store.filesystem import Store
from orchestrator.store.index import SweepStatus

POLL_SECONDS = 2.0
_POLL_CPU_FRACTION = 0.1
_MAX_TRIALS_SHOWN, _MAX_CAUSES_SHOWN = 16, 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StatusSample:
    holder: dict[str, str]
    status: SweepStatus
    progress: dict[str, Any]

    @staticmethod
    def from_store(store: Store) -> "_StatusSample":
        holder = lease.read_lease(store)  # Read first: without a lease, the counts are final.
        try:
            sweep_progress = store.parse(PROGRESS_FILE, lambda content: json.loads(bytes(content)))
        except MissingFileError:
            sweep_progress = {"summary": "", "trials": []}
        return _StatusSample(holder, SweepStatus.read(store), sweep_progress)

    def format_line(self) -> str:
        return f"Cells: {self.status}  {self.progress['summary']}".rstrip()

    def render_screen(self) -> Text:
        trials = [f"{fraction:7.1%}  {name}" for name, fraction in self.progress["trials"]]
        if omitted := trials[_MAX_TRIALS_SHOWN:]:
            trials[_MAX_TRIALS_SHOWN:] = [f"  ... and {len(omitted):,} more trials"]
        return Text("\n".join([self.format_line(), *trials]))


def _poll_status(store: Store) -> Iterator[_StatusSample]:
    """Yield samples until the lease is released or its heartbeat is stale."""
    holder: dict[str, str] = {}
    heartbeat_at = time.monotonic()
    for interval in generate_intervals(POLL_SECONDS, _POLL_CPU_FRACTION):
        polled_at = time.monotonic()
        yield (sample := _StatusSample.from_store(store))
        if not sample.holder:
            return
        if sample.holder != holder:
            holder, heartbeat_at = sample.holder, time.monotonic()
        elif polled_at - heartbeat_at > lease.STALE_SECONDS:
            log.warning("The sweep's lease is stale (%s). Rerun it to resume.", holder["driver"])
            return
        if not store.is_local:  # One read has succeeded, so treat later errors as transient.
            store = replace(store, retry_timeout=lease.RETRY_TIMEOUT_SECONDS)
        time.sleep(interval)


def print_sweep_status(status: SweepStatus) -> None:
    for cause in status.causes[:_MAX_CAUSES_SHOWN]:
        print(f"Failed: {cause}", file=sys.stderr)
    print(f"Cells: {status}")


def watch_sweep(store: Store, as_json: bool) -> SweepStatus:
    """Show the status until the sweep ends, and return the final one.

    A terminal gets a live display. Otherwise a line is printed when the counts change, or after
    `LOG_INTERVAL_SECONDS`.
    """
    if sys.stdout.isatty() and not as_json:
        with Live(transient=True, auto_refresh=False) as live:
            for sample in _poll_status(store):
                live.update(sample.render_screen(), refresh=True)
        return sample.status
    counts, printed_at = None, 0.0
    for sample in _poll_status(store):
        is_due = time.monotonic() - printed_at > LOG_INTERVAL_SECONDS
        if sample.status.counts != counts or is_due:
            counts, printed_at = sample.status.counts, time.monotonic()
            if as_json or sample.holder:
                print(json.dumps(counts) if as_json else sample.format_line(), flush=True)
    return sample.status
