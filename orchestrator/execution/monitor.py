"""Publishes the progress of running trials to the log, to `status --watch` and to the cluster."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

from orchestrator.execution.scheduler import Attempt, PackScheduler
from orchestrator.execution.sweep_progress import PROGRESS_FILE, SweepProgress
from orchestrator.periodic import run_periodically
from orchestrator.progress import Progress
from orchestrator.store.filesystem import Store
from orchestrator.store.index import SweepStatus

PUBLISH_SECONDS = 2.0
MAX_SHAPES = 50
"""Further shapes get the label `other`, which bounds the number of Prometheus series."""
_DISTRIBUTIONS = ("train", "prior")
_CPU_FRACTION = 0.02
_THROUGHPUT_WINDOW = 15
_PRIOR_SECONDS, _MAX_PRIOR_FRACTION = 10.0, 0.05
"""The cost model's weight in the time left, so that a slow start cannot inflate it unboundedly."""


class Monitor:
    def __init__(
        self, scheduler: PackScheduler, store: Store, publish: Callable[[SweepProgress], None]
    ) -> None:
        self.scheduler, self.publish, self.progress = scheduler, publish, Progress()
        self.store, self.status = store, SweepStatus.read(store)
        self._seen_count, self._running = 0, list[Attempt]()
        self._ended_steps, self._ended_seconds, self._busy_seconds = 0, 0.0, 0.0
        self._ended_risks: dict[tuple[str, str], tuple[float, int]] = {}
        self._step_samples = deque([(time.monotonic(), 0)], maxlen=_THROUGHPUT_WINDOW)
        self._shapes: set[str] = set()
        self._may_stop_early = any(pack.may_stop_early for pack in scheduler.schedule.packs)
        self._has_finished_trial = False

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        publishing = run_periodically(PUBLISH_SECONDS, self._publish_progress, _CPU_FRACTION)
        with self.progress, publishing:
            yield

    def refresh_status(self) -> None:
        self.status = SweepStatus.read(self.store)

    def _publish_progress(self) -> None:
        sweep_progress = self.compute_progress()
        details = sweep_progress.format_details()
        self.progress.show(sweep_progress.fraction, details, sweep_progress.seconds_left)
        try:
            content = json.dumps(sweep_progress.to_status_dict()).encode()
            self.store.write(PROGRESS_FILE, content, is_durable=False)
        finally:
            self.publish(sweep_progress)

    def compute_progress(self) -> SweepProgress:
        self._update_attempts()
        risks, losses = dict(self._ended_risks), defaultdict(list)
        remaining = [attempt.pack.seconds for attempt in list(self.scheduler.waiting)]
        done_seconds = self._ended_seconds
        for attempt in self._running:
            done_seconds += attempt.pack.seconds * attempt.progress.fraction
            remaining.append(attempt.pack.seconds * (1 - attempt.progress.fraction))
            self._add_risks(risks, attempt)
            if attempt.progress.loss is not None:
                losses[self._get_shape_label(attempt)].append(attempt.progress.loss)
        steps = self._ended_steps + sum(attempt.progress.steps for attempt in self._running)
        now, (start_time, start_steps) = time.monotonic(), self._step_samples[0]
        training_count = sum(attempt.progress.seconds > 0 for attempt in self._running)
        busy_count = min(training_count, self.scheduler.schedule.device_count)
        self._busy_seconds += busy_count * (now - self._step_samples[-1][0])
        self._step_samples.append((now, steps))
        return SweepProgress(
            cells=self.status.counts,
            fraction=done_seconds and done_seconds / (done_seconds + sum(remaining)),
            seconds_left=self._estimate_seconds_left(done_seconds, remaining),
            steps_per_second=(steps - start_steps) / (now - start_time),
            trials=[(attempt.pack.name, attempt.progress.fraction) for attempt in self._running],
            crash_count=self.scheduler.crash_count,
            gpu_bytes=sum(attempt.progress.gpu_bytes for attempt in self._running),
            losses={shape: fmean(values) for shape, values in losses.items()},
            risks={key: total / count for key, (total, count) in risks.items()},
            starting_count=len(self._running) - training_count,
        )

    def _estimate_seconds_left(self, done_seconds: float, remaining: list[float]) -> float | None:
        """Scale the packs' `remaining` modelled seconds by the ratio of measured to modelled."""
        # Until a trial has ended, nothing indicates at which step early stopping ends a run.
        if not done_seconds or (self._may_stop_early and not self._has_finished_trial):
            return None
        device_count = self.scheduler.schedule.device_count
        total_seconds = done_seconds + sum(remaining)
        prior_seconds = min(_PRIOR_SECONDS * device_count, _MAX_PRIOR_FRACTION * total_seconds)
        ratio = (self._busy_seconds + prior_seconds) / (done_seconds + prior_seconds)
        return ratio * max([sum(remaining) / device_count, *remaining])

    def _update_attempts(self) -> None:
        """Accumulate each ended trial once, so that the cost does not grow with their number."""
        new_attempts = self.scheduler.started[self._seen_count :]
        self._seen_count += len(new_attempts)
        attempts, self._running = self._running + new_attempts, []
        for attempt in attempts:
            if attempt.progress.outcome:
                self._has_finished_trial |= attempt.progress.outcome == "done"
                self._ended_steps += attempt.progress.steps
                self._ended_seconds += attempt.pack.seconds * attempt.progress.fraction
                self._add_risks(self._ended_risks, attempt)
            else:
                self._running.append(attempt)

    def _add_risks(self, sums: dict[tuple[str, str], tuple[float, int]], attempt: Attempt) -> None:
        progress = attempt.progress
        for distribution in progress.risks.keys() & _DISTRIBUTIONS:
            total, count = sums.get(key := (self._get_shape_label(attempt), distribution), (0.0, 0))
            risk_sum = progress.risks[distribution] * progress.cell_count
            sums[key] = total + risk_sum, count + progress.cell_count

    def _get_shape_label(self, attempt: Attempt) -> str:
        shape = attempt.pack.shape_name
        if len(self._shapes) < MAX_SHAPES:
            self._shapes.add(shape)
        return shape if shape in self._shapes else "other"
