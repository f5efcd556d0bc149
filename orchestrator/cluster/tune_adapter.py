"""Runs packs as Ray Tune trials."""

import logging
import signal
import tempfile
import time
import traceback
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune
from ray.tune.search import Searcher, SearchGenerator

from orchestrator.cluster import compat, nodes
from orchestrator.cluster import pool as node_pool
from orchestrator.cluster.connection import override_ray_variables
from orchestrator.cluster.pool import NodePool, WaitLog
from orchestrator.cluster.shipping import DriverEnvironment
from orchestrator.errors import StoreError, SweepError
from orchestrator.execution.messages import TrialProgress, request_pause, write_pack_spec
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.execution.trial import TrialRunner
from orchestrator.planning import gpu_calibration
from orchestrator.planning.versions import generate_probes
from orchestrator.store.filesystem import Store
from trainables.checks.fingerprint_cache import FingerprintCache, PlugInMismatchError

REPORT_SECONDS = 2.0
_MIN_SECONDS_FOR_PROCESS = 300.0
"""Ray's dashboard names a process only once, but a new process takes seconds to import torch."""
_MIN_GPU_SECONDS_FOR_PROCESS = 4.0
"""Of the GPU's own time. A trial that compiles kernels and shares the GPU lasts much longer."""
_NODE_POLL_SECONDS = 2.0
_LOW_ON_MEMORY = "running low on memory"
_SETUP_FAILURE = "error raised in its creation task"
_CRASH_CAUSES = {
    _LOW_ON_MEMORY: "Ray killed it, as its node was low on memory",
    "worker process has died": "its process was killed, or crashed",
    "actor is temporarily unavailable": "its process or node is not responding",
    "node has died": "its node has died",
}
"""Maps a phrase in Ray's long error text to a one-line cause."""
_TUNE_VARIABLES = {
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_GLOBAL_CHECKPOINT_S": "inf",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even with verbose=0.
}


class PackTrial(tune.Trainable):
    """Trains only during the driver's `step` calls, so it stops soon after the driver dies."""

    has_failed = False

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune reuses a process only for a trial with an equal resource request.
        name = f"{config['name']} ({uuid.uuid4().hex[:8]})" if config["is_long"] else ""
        bundle, selector = {"CPU": config["cpus"], "GPU": config["gpu"]}, config["selector"]
        return tune.PlacementGroupFactory([bundle], name=name, bundle_label_selector=[selector])

    def __repr__(self) -> str:
        name = self.config["name"]
        return str(name) if self.config["is_long"] else f"{name}, then other short trials"

    def setup(self, config: dict[str, Any], **arguments: Any) -> None:
        self.environment: DriverEnvironment = arguments["environment"]
        self.store, self.sweep = arguments["handle"].open(), arguments["sweep"]
        self.fingerprints = FingerprintCache()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.trial: TrialRunner | None = None
        return True

    def _start_trial(self) -> TrialRunner:
        self.environment.install()
        config = self.config
        torch.set_num_threads(max(1, int(config["cpus"])))  # Overrides OMP_NUM_THREADS.
        # Ray has restricted CUDA_VISIBLE_DEVICES to the assigned GPU.
        device = gpu_calibration.acquire_gpu(config["gpu"]) if config["gpu"] else "cpu"
        arguments = self.store, config["packs"], self.sweep, device, config["is_warm_up"]
        trial = TrialRunner(*arguments, fingerprints=self.fingerprints)
        self.iterator = trial.run_packs()
        return trial

    def _run_until_report(self, trial: TrialRunner) -> dict[int, TrialProgress]:
        trial.runners[0].poll_pause_request()
        deadline = time.monotonic() + REPORT_SECONDS
        for _ in self.iterator:
            if time.monotonic() > deadline:
                break
        reports, node = trial.collect_progress(), nodes.describe_current_node
        for progress in reports.values():
            if progress.outcome == "store error":
                store = replace(self.store, retry_timeout=0.0)
                has_read_store = any(runner.total_work for runner in trial.runners)
                access_error = None if has_read_store else nodes.check_store_access(store)
                progress.cause = access_error or f"{node()}: {progress.cause}"
        return reports

    def step(self) -> dict[str, Any]:
        if self.has_failed:
            # An error can leave the CUDA context unusable, and Tune reuses only finished trials.
            raise RuntimeError("This process is not reused after a failure.")
        # The title appears in the dashboard and in `ps`. Ray resets it on each call.
        compat.setproctitle(f"ray::{self.config['name']}")
        try:
            self.trial = self.trial or self._start_trial()
            reports = self._run_until_report(self.trial)
            is_done = self.trial.has_succeeded
            self.has_failed = self.trial.has_ended and not is_done
        except gpu_calibration.GpuError as error:  # The node joined after the driver's last poll.
            progress = TrialProgress(outcome="interrupted", cause=str(error))
            reports = dict.fromkeys(self.config["packs"], progress)
            is_done, self.has_failed = False, True
        except PlugInMismatchError as error:
            return {"error": f"{nodes.describe_current_node()}: {error}"}
        except Exception:  # The runner handles the errors of training, so a retry would not help.
            return {"error": nodes.describe_setup_error(traceback.format_exc())}
        if is_done:
            torch.cuda.empty_cache()
        return {"reports": [(n, asdict(report)) for n, report in reports.items()], "done": is_done}

    def cleanup(self) -> None:
        # Ray next sends SIGTERM twice, and its handler prints a traceback if the second is late.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _PackSearcher(Searcher):
    def __init__(
        self, scheduler: PackScheduler, pool: NodePool, store: Store, fingerprints: FingerprintCache
    ) -> None:
        super().__init__()
        self.scheduler, self.pool, self.store = scheduler, pool, store
        self.fingerprints = fingerprints

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        numbers = self.scheduler.dequeue_trial()
        if not numbers:
            return None
        packs = [self.scheduler.running[number].pack for number in numbers]
        for number, pack in zip(numbers, packs, strict=True):
            probes = generate_probes(r for segment in pack.segments for r in segment.requests)
            expectations = self.fingerprints.build_expectations(probes)
            write_pack_spec(self.store, number, pack.segments, expectations)
        pack = max(packs, key=lambda pack: pack.seconds)
        min_seconds = (
            _MIN_GPU_SECONDS_FOR_PROCESS if pack.gpu_fraction else _MIN_SECONDS_FOR_PROCESS
        )
        is_long = pack.seconds > min_seconds or self.scheduler.has_slot_for_each_pack
        min_gpu_bytes = max(pack.min_gpu_bytes for pack in packs)
        excluded = self.pool.list_unsuitable_gpu_nodes(min_gpu_bytes) if pack.gpu_fraction else []
        resources = {
            "cpus": pack.cpus,
            "gpu": pack.gpu_fraction,
            "selector": nodes.exclude_nodes(excluded),
        }
        return resources | {
            "packs": numbers,
            "name": pack.name + (f" and {len(packs) - 1} more" if len(packs) > 1 else ""),
            "is_long": is_long or pack.shared_trial is not None,
            "is_warm_up": self.scheduler.running[numbers[0]].is_warm_up,
        }

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """Do nothing: `_ProgressCallback` receives more detail."""


class _PackSearchGenerator(SearchGenerator):
    """Unlike `SearchGenerator`, it can produce more trials after it has reported being finished."""

    def __init__(self, searcher: _PackSearcher) -> None:
        super().__init__(searcher)
        self.scheduler = searcher.scheduler

    def is_finished(self) -> bool:
        return self.scheduler.is_empty

    def save_to_dir(self, *_: Any, **__: Any) -> None:
        """Do nothing: sweeps resume from the store."""


class _StaleRequestsError(Exception):
    """No trial is running, and the pending ones may request nodes that have left."""


class _ProgressCallback(tune.Callback):
    """Passes the trials' progress and the cluster's changes to the scheduler."""

    def __init__(self, scheduler: PackScheduler, pool: NodePool, store: Store) -> None:
        self.scheduler, self.pool, self.store = scheduler, pool, store
        self.polled_at = time.monotonic()
        self.initial_hardware, self.wait_log = scheduler.hardware, WaitLog(node_pool.STALL_SECONDS)
        self.started_ids: set[str] = set()
        self.error: SweepError | None = None

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        if time.monotonic() - self.polled_at < _NODE_POLL_SECONDS:
            return
        scheduler, self.polled_at = self.scheduler, time.monotonic()
        self.pool.update(scheduler.is_on_gpu, scheduler.count_target_devices())
        if hardware := self.pool.get_hardware(scheduler.is_on_gpu):
            scheduler.set_hardware(hardware)
        if self.started_ids or not scheduler.running:
            return
        if hardware is None or (self.wait_log.is_due and hardware != self.initial_hardware):
            raise _StaleRequestsError
        if self.wait_log.is_due:
            pack = next(iter(scheduler.running.values())).pack
            request = f"{pack.cpus:g} CPU and {pack.gpu_fraction:g} GPU"
            self.pool.report_stall(self.wait_log, f"{pack.name} to start, which needs {request}")

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.started_ids.add(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        if "error" in result:
            self.error = SweepError(result["error"])
            return
        self.scheduler.record_progress({n: TrialProgress(**r) for n, r in result["reports"]})
        if (number := self.scheduler.select_trial_to_pause()) is not None:
            with suppress(StoreError):  # The trials report it.
                request_pause(self.store, number)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.started_ids.discard(trial.trial_id)
        self.wait_log = WaitLog(node_pool.STALL_SECONDS)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.on_trial_complete(iteration, trials, trial)
        error = Path(trial.error_file).read_text().strip()
        if _SETUP_FAILURE in error:
            self.error = SweepError(nodes.describe_setup_error(error, "a node"))
            return
        causes = (cause for phrase, cause in _CRASH_CAUSES.items() if phrase in error)
        cause = next(causes, error.splitlines()[-1])
        for number in trial.config["packs"]:
            self.scheduler.record_crash(number, cause, _LOW_ON_MEMORY in error)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        if self.error:  # Tune would wrap an exception from the other methods.
            raise self.error


def _run_tune(
    scheduler: PackScheduler,
    pool: NodePool,
    store: Store,
    sweep: int,
    fingerprints: FingerprintCache,
) -> None:
    arguments = {"handle": nodes.StoreHandle(store), "environment": ray.get(pool.environment)}
    trainable = tune.with_parameters(PackTrial, sweep=sweep, **arguments)
    trainable.__qualname__ = PackTrial.__name__  # The dashboard shows it.
    with tempfile.TemporaryDirectory(prefix="iclsweep-") as temp_directory:
        tune.run(
            trainable,
            name=f"sweep-{sweep}-{time.time_ns()}",
            search_alg=_PackSearchGenerator(_PackSearcher(scheduler, pool, store, fingerprints)),
            num_samples=-1,
            callbacks=[_ProgressCallback(scheduler, pool, store)],
            reuse_actors=True,
            trial_name_creator=lambda trial: str(trial.config["name"]),
            trial_dirname_creator=lambda trial: str(trial.trial_id),
            storage_path=temp_directory,  # Only this process writes it, and nothing reads it.
            raise_on_failed_trial=False,
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # The default would clear a notebook's cell.
        )


def run_packs(
    scheduler: PackScheduler,
    pool: NodePool,
    store: Store,
    sweep: int,
    fingerprints: FingerprintCache,
) -> None:
    tune_log = logging.getLogger("ray.tune")
    with override_ray_variables(_TUNE_VARIABLES), compat.patch_tune(), ExitStack() as stack:
        stack.callback(tune_log.setLevel, tune_log.level)
        tune_log.setLevel(logging.CRITICAL)
        while not scheduler.is_empty:
            try:
                _run_tune(scheduler, pool, store, sweep, fingerprints)
            except _StaleRequestsError:
                scheduler.requeue_unstarted()
                request = scheduler.is_on_gpu, scheduler.count_target_devices()
                timeout = node_pool.REPLACEMENT_TIMEOUT_SECONDS
                scheduler.set_hardware(pool.require_hardware(*request, timeout))
        pool.demand.cancel()
