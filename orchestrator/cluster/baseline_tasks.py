"""Computes baselines as Ray tasks. A slow baseline is split by samples across the cluster."""

import functools
import itertools
import pickle
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle
from torch import Tensor

from orchestrator.cluster import pool as node_pool
from orchestrator.cluster.nodes import describe_current_node, describe_setup_error
from orchestrator.cluster.pool import NodePool, WaitLog
from orchestrator.cluster.shipping import DriverEnvironment
from orchestrator.errors import SweepError
from orchestrator.evaluation.baselines import BaselineError, ComputedBaselines, predict_baseline
from trainables.cell import Cell
from trainables.checks.fingerprint import Probe
from trainables.checks.fingerprint_cache import FingerprintCache, PlugInMismatchError
from trainables.evaluation import Baseline
from trainables.models.base import Model
from trainables.training_settings import Training


def _list_probes(baseline: Baseline) -> list[Probe]:
    problem, distribution = baseline.test_set.problem, baseline.test_set.distribution
    model = Model.find("gpt2").parse({})  # These probes use no model.
    cell = Cell(problem.task, model, Training(k=problem.k, epochs=0))
    probes = Probe(problem.task, cell, distribution), Probe(baseline.estimator, cell)
    return [probe for probe in probes if probe.subject.is_plug_in]


@functools.cache
def _get_worker_fingerprints(environment_id: str) -> FingerprintCache:
    return FingerprintCache()


@ray.remote(num_cpus=1, max_retries=5)
def _predict_samples(
    environment: DriverEnvironment, pickled_job: bytes, samples: range
) -> np.ndarray | str | SweepError:
    """Return the predictions, the baseline's error text, or the error of loading the baseline.

    Ray would wrap a raised exception in its own traceback.
    """
    try:
        environment.install()
        baseline, expectations = pickle.loads(pickled_job)
        _get_worker_fingerprints(environment.id).verify_expectations(expectations)
        return predict_baseline(baseline, samples).numpy()
    except PlugInMismatchError as error:
        return SweepError(f"{describe_current_node()}: {error}")
    except BaselineError as error:
        return error.cause
    except Exception:
        return SweepError(describe_setup_error(traceback.format_exc()))


def _wait_for_task(tasks: list[Any], pool: NodePool) -> Any:
    wait_log = WaitLog(node_pool.STALL_SECONDS)
    while not (finished := ray.wait(tasks, timeout=1)[0]):
        if wait_log.is_due:
            pool.require_hardware(False, 1, node_pool.REPLACEMENT_TIMEOUT_SECONDS)
            pool.report_stall(wait_log, "a baseline's predictions")
    return finished[0]


def compute_on_cluster(
    baselines: Sequence[Baseline], pool: NodePool, fingerprints: FingerprintCache
) -> ComputedBaselines:
    max_task_count = 4 * pool.require_hardware(on_gpu=False, target_count=1, min_seconds=0).cpus
    predict = _predict_samples.options(**pool.task_options)
    pending = (
        (i, part) for i, baseline in enumerate(baselines) for part in baseline.split_samples()
    )
    running: dict[Any, tuple[int, range]] = {}
    finished: dict[int, dict[range, Tensor]] = {}
    try:
        while True:
            for i, part in itertools.islice(pending, max_task_count - len(running)):
                job = baselines[i], fingerprints.build_expectations(_list_probes(baselines[i]))
                task = predict.remote(pool.environment, cloudpickle.dumps(job), part)
                running[task] = i, part
            if not running:
                return
            i, part = running.pop(task := _wait_for_task(list(running), pool))
            try:
                result, parts = ray.get(task), baselines[i].split_samples()
            except ray.exceptions.RayError as error:  # The worker process died on every retry.
                raise BaselineError(baselines[i], str(error)) from None
            if isinstance(result, str | SweepError):
                raise BaselineError(baselines[i], result) if isinstance(result, str) else result
            finished.setdefault(i, {})[part] = torch.tensor(result)
            if len(finished[i]) == len(parts):
                predictions = finished.pop(i)
                yield baselines[i], [predictions[part] for part in parts]
    finally:
        for task in running if ray.is_initialized() else ():  # The caller's Ray may stay up.
            ray.cancel(task)
