"""Chooses the next pack to run, and handles the outcome of each trial. No Ray and no store."""

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.errors import StoreError
from orchestrator.execution import balancing
from orchestrator.execution.messages import TrialOutcome, TrialProgress
from orchestrator.execution.retry import Retry, RetryPolicy
from orchestrator.grid.expansion import CellRequest
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.planning import calibration
from orchestrator.planning.packing import (
    Hardware,
    PackSpec,
    build_schedule,
    count_target_devices,
    count_trials_per_gpu,
)
from orchestrator.planning.plan import Plan
from orchestrator.progress import format_duration

_MAX_LOGGED_TRIALS = 200
_MAX_WAITING_PER_CORE = 16

log = logging.getLogger(__name__)


@dataclass
class Attempt:
    pack: PackSpec
    stalled_attempt_count: int = 0
    """The consecutive earlier attempts that stored nothing."""
    is_retry: bool = False
    progress: TrialProgress = field(default_factory=TrialProgress)
    is_pausing: bool = False
    is_warmed_up: bool = False
    """Whether the pack is ready for its shared trial."""

    @property
    def is_warm_up(self) -> bool:
        """The packs of a shared trial first compile their kernels in parallel, in own trials."""
        return self.pack.shared_trial is not None and not self.is_warmed_up

    @property
    def trial(self) -> object:
        """Equal for the attempts that run in one trial."""
        return self.pack.shared_trial if self.is_warmed_up else id(self)

    @property
    def family(self) -> tuple[str, str]:
        return self.pack.pack_key.task.name, self.pack.pack_key.model.name


class PackScheduler:
    def __init__(
        self,
        plan: Plan,
        resources: ResourcesConfig,
        hardware: Hardware,
        replan: Callable[[Sequence[CellRequest]], Plan],
        record_failure: Callable[[Sequence[CellRequest], str], None],
    ) -> None:
        """`replan` plans the work that is not stored; `record_failure` takes cells and a cause."""
        self.resources, self.hardware, self.policy = resources, hardware, RetryPolicy()
        self.replan, self.record_failure = replan, record_failure
        self.schedule = build_schedule(plan.segments, resources, hardware)
        self.waiting = deque(map(Attempt, self.schedule.packs))
        self.running: dict[int, Attempt] = {}
        self.started: list[Attempt] = []
        """Indexed by pack number. It is append-only, so that another thread can read it."""
        self.crash_count = 0
        self._ended: deque[Attempt] = deque()
        self._successes: Counter[tuple[str, str]] = Counter()
        self._failures: Counter[tuple[str, str]] = Counter()
        self._logs_each_trial = len(self.waiting) <= _MAX_LOGGED_TRIALS

    @property
    def is_empty(self) -> bool:
        """Whether nothing is waiting. A running trial that crashes adds packs again."""
        return not (self.waiting or self._ended)

    @property
    def is_on_gpu(self) -> bool:
        return self.hardware.gpus > 0 and self.resources.gpu != 0

    @property
    def has_slot_for_each_pack(self) -> bool:
        return len(self.schedule.packs) <= self.schedule.slot_count

    def count_target_devices(self) -> int:
        """Return the number of GPUs or cores that the remaining work can use; 0 if none waits."""
        if not self.waiting:
            return 0
        attempts = [*self.running.values(), *self.waiting]
        seconds = sum(a.pack.seconds * (1 - a.progress.fraction) for a in attempts)
        max_trials = len(self.running) + sum(len(a.pack.segments) for a in self.waiting)
        return count_target_devices(seconds, max_trials, self.resources)

    def set_hardware(self, hardware: Hardware) -> None:
        """Partition the waiting runs again if `hardware` has changed. Retries keep their packs."""
        if hardware == self.hardware:
            return
        self.hardware = hardware
        retries = [replace(a, pack=a.pack.fit_to(hardware)) for a in self.waiting if a.is_retry]
        segments = [s for a in self.waiting if not a.is_retry for s in a.pack.segments]
        self.schedule = build_schedule(segments, self.resources, hardware)
        self.waiting = deque([*retries, *map(Attempt, self.schedule.packs)])
        log.info(
            "The cluster now has %s. Trials waiting: %d.",
            self.describe_devices(),
            len(self.waiting),
        )

    def describe_devices(self) -> str:
        count, gpu = self.schedule.device_count, self.hardware.gpu
        if not self.is_on_gpu:
            return f"{count:,} CPU core{'s' * (count != 1)}"
        model = f"{gpu.name}, " if gpu.name and not self.hardware.max_gpu_bytes else ""
        sizes = dict.fromkeys((gpu.memory_bytes, self.hardware.largest_gpu_bytes))
        memory = " to ".join(f"{size / 2**30:.0f}" for size in sizes)
        return f"{count:,} GPU{'s' * (count != 1)} ({model}{memory} GiB)"

    def requeue_unstarted(self) -> None:
        """Return the dequeued packs to the queue. The executor has started none of them."""
        for attempt in reversed(self.running.values()):
            self.waiting.appendleft(replace(attempt))
            attempt.progress = TrialProgress(outcome="interrupted")
        self.running.clear()

    def dequeue_trial(self) -> list[int]:
        """Return the numbers of the next trial's packs, or none if the hardware has no capacity.

        No pack is dequeued in advance, so that a crashed pack is the next to run.
        """
        while self._ended:
            self._handle_outcome(self._ended.popleft())
        while self.waiting and self._exceeds_failure_limit(self.waiting[0].family):
            self.waiting.popleft()
        if not self.waiting or (self.running and not self._has_capacity()):
            return []
        indices = self._select_waiting_packs()
        numbers = list(range(len(self.started), len(self.started) + len(indices)))
        for number, index in zip(numbers, indices, strict=True):
            self.started.append(self.waiting[index])
            self.running[number] = self.waiting[index]
        for index in reversed(indices):
            del self.waiting[index]
        if numbers and self._logs_each_trial:
            names = ", ".join(self.running[number].pack.name for number in numbers)
            log.info("%s %s.", "Preparing" if self.started[-1].is_warm_up else "Starting", names)
        return numbers

    def _select_waiting_packs(self) -> list[int]:
        """Return the indices of the next trial's packs. A shared trial waits for its warm-ups."""
        if self._is_balancing:
            seconds = self._estimate_seconds_left()
            return [balancing.find_critical_pack(*seconds, self.hardware.cpus) or 0]
        if not self.waiting[0].is_warmed_up:
            return [0]
        attempts = (*self.running.values(), *self.waiting)
        incomplete = {attempt.pack.shared_trial for attempt in attempts if attempt.is_warm_up}
        trial = next((a.trial for a in self.waiting if a.trial not in incomplete), None)
        return [index for index, attempt in enumerate(self.waiting) if attempt.trial == trial]

    @property
    def _is_balancing(self) -> bool:
        """Whether packs have one core each, and few enough are waiting that one may be critical."""
        if self.is_on_gpu or len(self.waiting) > _MAX_WAITING_PER_CORE * self.hardware.cpus:
            return False
        return all(a.pack.cpus == 1 for a in (*self.waiting, *self.running.values()))

    def _estimate_seconds_left(self) -> tuple[list[float], list[float]]:
        """Return those of the waiting and of the running packs, at the measured throughput."""
        ratios = {
            number: a.progress.seconds / (a.progress.fraction * a.pack.seconds)
            for number, a in self.running.items()
            if a.progress.fraction and a.progress.seconds > 1
        }
        default_ratio = statistics.median(ratios.values()) if ratios else 1.0
        return [default_ratio * attempt.pack.seconds for attempt in self.waiting], [
            ratios.get(number, default_ratio) * a.pack.seconds * (1 - a.progress.fraction)
            for number, a in self.running.items()
        ]

    def _can_split(self, pack: PackSpec) -> bool:
        return self.resources.pack is None and pack.is_divisible

    def select_trial_to_pause(self) -> int | None:
        """Return the number of a trial to end at a checkpoint, so that no core is left idle."""
        attempts = list(self.running.values())
        is_settled = all(a.progress.seconds > 1 and not a.is_pausing for a in attempts)
        if self._ended or not (is_settled and self._is_balancing):
            return None
        can_split = [self._can_split(attempt.pack) for attempt in attempts]
        seconds = self._estimate_seconds_left()
        index = balancing.select_pack_to_pause(*seconds, can_split, self.hardware.cpus)
        if index is None or attempts[index].pack.segments[0].start_step is None:
            return None
        attempts[index].is_pausing = True
        return list(self.running)[index]

    def record_progress(self, reports: Mapping[int, TrialProgress]) -> None:
        """Record the progress of packs, by number."""
        for number, progress in reports.items():
            self.running[number].progress = progress
            if progress.outcome:
                self._ended.append(self.running.pop(number))

    def record_crash(self, number: int, cause: str, is_out_of_memory: bool) -> None:
        """Record that a trial's process or node has died."""
        if attempt := self.running.get(number):
            can_halve = is_out_of_memory and len(attempt.pack.segments) > 1
            outcome: TrialOutcome = "out of memory" if can_halve else "interrupted"
            self.record_progress({number: replace(attempt.progress, outcome=outcome, cause=cause)})

    def close(self) -> None:
        for attempt in (*self._ended, *self.running.values()):
            progress = attempt.progress
            calibration.record_throughput(attempt.pack, progress.fraction, progress.seconds)

    def _has_capacity(self) -> bool:
        packs = {attempt.trial: attempt.pack for attempt in self.running.values()}.values()
        if self.is_on_gpu:
            used_gpus = sum(1 / count_trials_per_gpu(pack.gpu_fraction) for pack in packs)
            return used_gpus < self.hardware.gpus - 1e-6
        return sum(pack.cpus for pack in packs) < self.hardware.cpus

    def _exceeds_failure_limit(self, family: tuple[str, str]) -> bool:
        return self.policy.exceeds_failure_limit(self._successes[family], self._failures[family])

    def _handle_outcome(self, attempt: Attempt) -> None:
        pack, progress = attempt.pack, attempt.progress
        calibration.record_throughput(pack, progress.fraction, progress.seconds)
        if progress.outcome == "store error":
            raise StoreError(progress.cause)
        if progress.outcome == "done":
            self._successes[attempt.family] += 1
            if self._logs_each_trial:
                log.info("Finished %s in %s.", pack.name, format_duration(progress.seconds))
        elif progress.outcome == "paused" and attempt.is_warm_up:
            self._handle_warm_up(attempt)
        elif progress.outcome == "paused":
            self._handle_pause(pack)
        elif progress.outcome == "failed":
            self._count_failure(attempt)
        else:
            self.crash_count += 1
            remaining = self.replan(Plan(pack.segments).requests)
            if progress.outcome == "out of memory":
                self._handle_out_of_memory(attempt, remaining)
            else:
                self._handle_interruption(attempt, remaining)

    def _handle_warm_up(self, attempt: Attempt) -> None:
        """Queue the rest of the pack first. An eager step would occupy a shared trial's thread."""
        pack, trial = attempt.pack, attempt.pack.shared_trial
        assert trial is not None
        is_shared = not attempt.progress.is_eager
        if is_shared:
            pack = replace(pack, gpu_fraction=trial.gpu_fraction)
        else:
            pack = replace(pack, shared_trial=None)
        remaining = self.replan(Plan(pack.segments).requests)
        for part in self._repack(pack, remaining, len(pack.segments)):
            self.waiting.appendleft(Attempt(part, is_retry=True, is_warmed_up=is_shared))

    def _handle_pause(self, pack: PackSpec) -> None:
        """Queue the rest of `pack` last, divided among the idle cores."""
        remaining = self.replan(Plan(pack.segments).requests)
        idle_count = self.hardware.cpus - len(self.running) - len(self.waiting)
        part_count = max(1, idle_count) if self._can_split(pack) else 1
        pack_size = max(1, math.ceil(len(remaining.segments) / part_count))
        self.waiting.extend(
            Attempt(part, is_retry=True) for part in self._repack(pack, remaining, pack_size)
        )
        if self._logs_each_trial:
            log.info("Paused %s, to keep every core busy.", pack.name)

    def _count_failure(self, attempt: Attempt) -> None:
        self._failures[attempt.family] += 1
        log.warning("%s has failed.", attempt.pack.name)

    def _handle_out_of_memory(self, attempt: Attempt, remaining: Plan) -> None:
        """A run that does not fit fails alone: it does not count towards the failure limit."""
        pack = attempt.pack
        if attempt.is_warmed_up:  # The other packs of its trial may have used the memory.
            log.warning("%s ran out of memory. Retrying in a trial of its own.", pack.name)
            self._requeue(replace(pack, shared_trial=None), remaining, Retry(len(pack.segments), 0))
            return
        assured_bytes = max(self.hardware.gpu.memory_bytes, pack.min_gpu_bytes)
        has_larger_gpu = assured_bytes < self.hardware.largest_gpu_bytes
        # Runs that have finished no longer count, but they may have used the memory.
        run_count = min(len(pack.segments), max(2, len(remaining.segments)))
        retry = self.policy.decide_after_out_of_memory(run_count, pack.gpu_fraction, has_larger_gpu)
        if retry is None:
            log.warning("%s ran out of memory, and has failed.", pack.name)
            self._record_memory_failure(attempt, remaining, "ran out of memory with one run")
            return
        change = f"gpu={retry.gpu_fraction:g}" if retry.gpu_fraction else f"pack={retry.pack_size}"
        change = "the largest GPU" if retry.needs_largest_gpu else change
        log.warning("%s ran out of memory. Retrying with %s.", pack.name, change)
        self._requeue(pack, remaining, retry)

    def _handle_interruption(self, attempt: Attempt, remaining: Plan) -> None:
        pack = attempt.pack
        before, after = (p.steps + len(p.requests) for p in (Plan(pack.segments), remaining))
        if retry := self.policy.decide_after_interruption(
            len(pack.segments), after < before, attempt.stalled_attempt_count
        ):
            log.warning("%s was interrupted and will resume: %s", pack.name, attempt.progress.cause)
            self._requeue(pack, remaining, retry)
            return
        count = self.policy.max_stalled_attempts
        event = f"failed {count} times without saving a checkpoint (likely out of memory)"
        self._record_memory_failure(attempt, remaining, event)
        self._count_failure(attempt)

    def _record_memory_failure(self, attempt: Attempt, remaining: Plan, event: str) -> None:
        shape = attempt.pack.pack_key
        self.record_failure(
            remaining.requests,
            f"Trial {attempt.pack.name} {event}. Reduce batch_size={shape.batch_size} or "
            f"m={shape.model.m}. Last error: {attempt.progress.cause}",
        )

    def _requeue(self, pack: PackSpec, remaining: Plan, retry: Retry) -> None:
        """Put the runs at the front of the queue. If they may be at fault, they run alone."""
        if (
            retry.stalled_attempt_count
            or retry.pack_size < len(pack.segments)
            or retry.gpu_fraction
        ):
            pack = replace(pack, shared_trial=None)
        pack = replace(pack, gpu_fraction=retry.gpu_fraction or pack.gpu_fraction)
        if retry.needs_largest_gpu:
            pack = replace(pack, min_gpu_bytes=self.hardware.largest_gpu_bytes)
        for part in reversed(self._repack(pack, remaining, retry.pack_size)):
            self.waiting.appendleft(Attempt(part, retry.stalled_attempt_count, is_retry=True))

    def _repack(self, pack: PackSpec, remaining: Plan, pack_size: int) -> list[PackSpec]:
        """Partition `remaining`. The resources of `pack` keep the results identical."""
        resources = self.resources.model_copy(update={"pack": pack_size})
        return [
            replace(pack, segments=part.segments, seconds=part.seconds).fit_to(self.hardware)
            for part in build_schedule(remaining.segments, resources, self.hardware).packs
        ]
