"""An executor that trains in the calling process, without Ray, so that a debugger can follow it."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from orchestrator.evaluation.baselines import (
    BaselineError,
    ComputedBaselines,
    compute_locally,
    use_one_thread,
)
from orchestrator.execution.messages import write_pack_spec
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.execution.sweep_progress import SweepProgress
from orchestrator.execution.trial import TrialRunner
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.planning.gpu_calibration import GpuError, probe_gpu
from orchestrator.planning.packing import Hardware
from orchestrator.planning.plan import Plan
from orchestrator.store.filesystem import Store
from trainables.evaluation import Baseline
from trainables.ops.caches import ensure_writable_caches

log = logging.getLogger(__name__)


class LocalExecutor(AbstractContextManager["LocalExecutor"]):
    """Runs one trial at a time, on the first GPU or on the CPU.

    With `raises_errors`, an exception in training or in a baseline propagates to the caller, and
    its cells stay pending. Otherwise it is recorded in the store, as on Ray.
    """

    def __init__(self, resources: ResourcesConfig, raises_errors: bool = True) -> None:
        self.resources, self.raises_errors = resources, raises_errors

    def __exit__(self, *_: object) -> None:
        """Do nothing: there is no process to stop."""

    def start(self, store: Store, plan: Plan) -> Hardware:
        if self.resources.gpu != 0 and torch.cuda.device_count():
            ensure_writable_caches()  # The end of an earlier call has reset the variable.
            try:
                return Hardware(cpus=1, gpus=1, gpu=probe_gpu())
            except GpuError as error:
                log.warning("The GPU is unusable: %s", error)
        return Hardware(cpus=1)

    def compute_baselines(self, baselines: Sequence[Baseline]) -> ComputedBaselines:
        try:
            yield from compute_locally(baselines)
        except BaselineError as error:
            raise (error.__context__ or error) if self.raises_errors else error from None

    @use_one_thread()  # As for a trial on Ray: the thread count can change a result's rounding.
    def run_packs(self, scheduler: PackScheduler, store: Store, sweep: int) -> None:
        while numbers := scheduler.dequeue_trial():
            for number in numbers:
                write_pack_spec(store, number, scheduler.running[number].pack.segments)
            attempt = scheduler.running[numbers[0]]
            device = "cuda" if attempt.pack.gpu_fraction else "cpu"
            trial = TrialRunner(
                store, numbers, sweep, device, attempt.is_warm_up, self.raises_errors
            )
            for _ in trial.run_packs():
                scheduler.record_progress(trial.collect_progress())
                self.on_progress(scheduler)
            scheduler.record_progress(trial.collect_progress())

    def on_progress(self, scheduler: PackScheduler) -> None:
        """A hook that is called after each of a runner's progress reports."""

    def publish_progress(self, progress: SweepProgress) -> None:
        """Do nothing: metrics are exported only through Ray."""
