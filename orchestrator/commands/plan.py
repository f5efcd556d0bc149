"""`iclsweep plan`: estimates a sweep's work, time and disk space without starting Ray."""

import logging
import math
from collections import Counter
from typing import Any

import torch
from rich.filesize import decimal

from orchestrator.cluster import host
from orchestrator.evaluation.baselines import find_missing_baselines
from orchestrator.grid.expansion import CellRequest, Grid
from orchestrator.planning.baseline_costs import MissingBaselines, sample_missing_baselines
from orchestrator.planning.cost_model import estimate_disk_bytes
from orchestrator.planning.duration import estimate_sweep_seconds
from orchestrator.planning.gpu_calibration import GpuError, GpuProfile, probe_gpu
from orchestrator.planning.packing import Hardware, build_schedule
from orchestrator.planning.plan import Plan, make_plan, require_imported_weights
from orchestrator.progress import format_rough_duration
from orchestrator.search.pipeline import generate_stages
from orchestrator.store.filesystem import Store
from orchestrator.store.index import CellIndex

log = logging.getLogger(__name__)


def _build_hardware(grid: Grid, cpus: int | None, gpus: int | None) -> Hardware:
    node_bytes = host.get_usable_memory_bytes() if cpus is None else math.inf
    gpu, usable_gpus = GpuProfile(), torch.cuda.device_count()
    if usable_gpus and gpus != 0 and grid.resources.gpu != 0:
        try:
            gpu = probe_gpu()
        except GpuError as error:
            log.warning("This machine has a GPU that torch cannot use: %s", error)
            usable_gpus = 0
    if gpus is None:
        # Assume a GPU if `resources.gpu` requires one, so that any machine can plan the grid.
        gpus = max(usable_gpus, int(bool(grid.resources.gpu)))
    cpus = cpus or host.count_usable_cores()
    return Hardware(
        cpus, gpus, gpu, node_cpus=cpus, cpus_per_gpu=cpus / max(1, gpus), node_bytes=node_bytes
    )


def estimate_sweep(grid: Grid, store: Store, cpus: int | None, gpus: int | None) -> dict[str, Any]:
    """Estimate the stages through the first incomplete one, whose results determine the rest."""
    require_imported_weights(grid.requests, store)
    requests: dict[str, CellRequest] = {}
    plan, baselines = Plan([]), []
    for stage in generate_stages(grid, store):
        requests |= {request.cell.id: request for request in stage.requests}
        plan = make_plan(stage.requests, store)
        baselines = find_missing_baselines(stage.baselines, store)
        if plan.segments or baselines:
            break
    is_adaptive = bool(grid.refine or grid.search.training or grid.search.baselines)
    hardware, cell_index = _build_hardware(grid, cpus, gpus), CellIndex.read(store)
    schedule = build_schedule(plan.segments, grid.resources, hardware)
    missing = (
        MissingBaselines(baselines, 1)
        if baselines
        else sample_missing_baselines(plan.requests, store)
    )
    seconds = estimate_sweep_seconds(schedule, missing, hardware)
    statuses = Counter(cell_index.get_status(r.cell.id, r.eval_spec) for r in requests.values())
    return {
        "cells": len(requests),
        "cells_done": statuses["done"],
        "cells_diverged": statuses["diverged"],
        "runs": len({request.cell.run_id for request in requests.values()}),
        "steps_to_train": plan.steps,
        "trials": len(schedule.packs),
        "trials_at_a_time": schedule.slot_count,
        "cpus": hardware.cpus,
        "gpus": hardware.gpus,
        "disk_bytes": estimate_disk_bytes(plan),
        "seconds": None if seconds is None else round(seconds),
        "slow_baselines": bool(baselines) or any(baseline.is_slow for baseline in missing.sample),
        "may_stop_early": any(r.cell.training.early_stopping for r in requests.values()),
        "more_may_follow": is_adaptive and bool(plan.segments or baselines),
    }


def format_estimate(estimate: dict[str, Any]) -> str:
    counts = dict(estimate)
    has_more_stages, is_slow = counts.pop("more_may_follow"), counts.pop("slow_baselines")
    may_stop_early = counts.pop("may_stop_early")
    disk_bytes, seconds = counts.pop("disk_bytes"), counts.pop("seconds")
    lines = [f"  {name.replace('_', ' '):<18}{count:>14,}" for name, count in counts.items()]
    lines.append(f"  {'disk, up to':<18}{decimal(disk_bytes):>14}")
    if seconds is None:
        lines.append(
            "No time estimate: this machine has no GPU, and no recorded throughput of one."
        )
    else:
        title = "time, up to" if may_stop_early else "time, about"
        lines.append(f"  {title:<18}{format_rough_duration(seconds):>14}")
    if is_slow:
        lines.append("The time includes slow baselines, which are computed first.")
    if has_more_stages:
        lines.append("The estimate excludes later stages of `search` or `refine`.")
    return "\n".join(lines)
