"""Runs the packs of one trial. On a GPU, several run at the same time, each on its own stream."""

import functools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress

import torch

from orchestrator.execution.messages import TrialProgress
from orchestrator.execution.runner import PackRunner
from orchestrator.store.filesystem import Store
from trainables.checks.fingerprint_cache import FingerprintCache

_MAX_QUEUED_CHUNKS = 6
"""For each pack. With more, a pack's wait for its own results would let other queues run empty."""
_POLL_SECONDS = 1e-4


@functools.cache  # Torch has 32 streams, and repeats them if more are created.
def _get_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()


class _PackQueue:
    """One pack's runner, and the work that it has queued on the device."""

    def __init__(self, runner: PackRunner, index: int) -> None:
        self.iterator = runner.run_pack()
        self.stream = _get_stream(index) if runner.device.type == "cuda" else None
        self.events: deque[torch.cuda.Event] = deque(maxlen=_MAX_QUEUED_CHUNKS)

    @property
    def is_full(self) -> bool:
        with suppress(RuntimeError):  # After a device fault, the runner meets it and records it.
            return len(self.events) == _MAX_QUEUED_CHUNKS and not self.events[0].query()
        return False

    def queue_work(self) -> bool:
        """Run the pack to its next yield, and return whether it has more work."""
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            has_work = next(self.iterator, False) is None
        if self.stream and has_work:
            with suppress(RuntimeError):
                self.events.append(self.stream.record_event())
        return has_work


class TrialRunner:
    def __init__(
        self,
        store: Store,
        numbers: Sequence[int],
        sweep: int,
        device: str,
        is_warm_up: bool = False,
        raises_errors: bool = False,
        fingerprints: FingerprintCache | None = None,
    ) -> None:
        """`numbers` are those of the packs. `PackRunner` describes the options."""
        options = raises_errors, is_warm_up, len(numbers) > 1, fingerprints
        self.runners = [PackRunner(store, number, sweep, device, *options) for number in numbers]
        self._unreported = list(self.runners)

    def run_packs(self) -> Iterator[None]:
        """Run every pack to its outcome, yielding often for progress reports."""
        if len(self.runners) == 1:
            yield from self.runners[0].run_pack()
            return
        queues = [_PackQueue(runner, index) for index, runner in enumerate(self.runners)]
        while queues:
            ready_queues = [queue for queue in queues if not queue.is_full]
            for queue in ready_queues:
                if not queue.queue_work():
                    queues.remove(queue)
            if ready_queues:
                yield
            else:
                time.sleep(_POLL_SECONDS)

    def collect_progress(self) -> dict[int, TrialProgress]:
        """Return the progress by pack number. An outcome is returned once."""
        progress = {runner.number: runner.get_progress() for runner in self._unreported}
        self._unreported = [r for r in self._unreported if progress[r.number].outcome is None]
        if self._unreported and torch.cuda.is_initialized():
            progress[self._unreported[0].number].gpu_bytes = torch.cuda.memory_reserved()
        return progress

    @property
    def has_ended(self) -> bool:
        return not self._unreported

    @property
    def has_succeeded(self) -> bool:
        return all(runner.progress.outcome in ("done", "paused") for runner in self.runners)
