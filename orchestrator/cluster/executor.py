"""The executor on Ray. Ray is imported and started only when there is work for it."""

import functools
import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from orchestrator.cluster.embedded import EmbeddedRay
from orchestrator.evaluation.baselines import ComputedBaselines, compute_locally
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.execution.sweep_progress import SweepProgress
from orchestrator.grid.expansion import Grid
from orchestrator.planning.gpu_calibration import GpuProfile
from orchestrator.planning.packing import Hardware, count_target_devices, estimate_total_seconds
from orchestrator.planning.plan import Plan
from orchestrator.store.filesystem import Store
from trainables.evaluation import Baseline

if TYPE_CHECKING:
    from orchestrator.cluster.metrics import Gauges
    from orchestrator.cluster.pool import NodePool

_WORKER_START_SECONDS = 2.0
_TASK_OVERHEAD_SECONDS = 0.01
"""A baseline that takes less time is faster in the driver than as a Ray task."""

log = logging.getLogger(__name__)


class RayExecutor(ExitStack):
    """Exiting the context releases the nodes, and disconnects unless the caller had connected."""

    def __init__(self, grid: Grid, embedded: EmbeddedRay | None = None) -> None:
        super().__init__()
        self.grid, self.embedded, self.is_connected = grid, embedded, False
        self._has_started, self._may_use_gpu = False, grid.resources.gpu != 0

    @functools.cached_property
    def _pool(self) -> "NodePool":
        from orchestrator.cluster.connection import connect_cluster
        from orchestrator.cluster.pool import NodePool
        from orchestrator.cluster.shipping import DriverEnvironment

        is_embedded, self.is_connected = self.enter_context(connect_cluster(self.embedded)), True
        environment = DriverEnvironment(self.grid.source.data, is_embedded)
        return self.enter_context(closing(NodePool(environment, is_embedded)))

    def _count_target_devices(self, plan: Plan, gpu: GpuProfile | None) -> int:
        seconds = estimate_total_seconds(plan.segments, gpu)
        return count_target_devices(seconds, len(plan.segments), self.grid.resources)

    def start(self, store: Store, plan: Plan) -> Hardware:
        from orchestrator.cluster.nodes import require_shared_store

        pool, hardware = self._pool, None
        if self._may_use_gpu:
            hardware = pool.wait_for_hardware(True, self._count_target_devices(plan, GpuProfile()))
        if hardware is None and self.grid.resources.gpu:
            return Hardware(cpus=1)  # The scheduler rejects the grid.
        if hardware is None:
            if self._may_use_gpu and (pool.gpus or not pool.demand.is_static):
                log.warning("No usable GPU is available, so `gpu: auto` selects the CPUs.")
            self._may_use_gpu = False
            hardware = pool.require_hardware(False, self._count_target_devices(plan, None), 0)
        if not self._has_started:
            require_shared_store(store)
            self._has_started = True
        return hardware

    def compute_baselines(self, baselines: Sequence[Baseline]) -> ComputedBaselines:
        """Cheap baselines run locally: all if Ray is not connected, or else while it is faster."""
        cheap = deque(baseline for baseline in baselines if not baseline.is_slow)
        slow = [baseline for baseline in baselines if baseline.is_slow]
        deadline = time.monotonic() + _WORKER_START_SECONDS
        while cheap and not slow and (not self.is_connected or time.monotonic() < deadline):
            started_at = time.monotonic()
            yield from compute_locally([cheap.popleft()])
            deadline += min(_TASK_OVERHEAD_SECONDS, time.monotonic() - started_at)
        if slow or cheap:
            from orchestrator.cluster.baseline_tasks import compute_on_cluster

            yield from compute_on_cluster([*slow, *cheap], self._pool, self.grid.fingerprints)

    def run_packs(self, scheduler: PackScheduler, store: Store, sweep: int) -> None:
        from orchestrator.cluster.tune_adapter import run_packs

        run_packs(scheduler, self._pool, store, sweep, self.grid.fingerprints)

    @functools.cached_property
    def _gauges(self) -> "Gauges":
        from orchestrator.cluster.metrics import Gauges

        return Gauges(self.grid.name)

    def publish_progress(self, progress: SweepProgress) -> None:
        self._gauges.publish(progress)
