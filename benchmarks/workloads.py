"""What the training benchmarks share: packs of cells, and a timer for any side's step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainables.cell import Cell
from trainables.training.pack import Pack

MEANS = {"task": "normal_means"}
LINEAR = {"task": "linear_regression", "curriculum": False}


def synchronize_torch() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class TrainingLoop(NamedTuple):
    """Each call of `run` trains every model for `step_count` steps."""

    run: Callable[[], object]
    step_count: int = 1
    synchronize: Callable[[], object] = synchronize_torch

    def measure_step_seconds(self, seconds: float, warm_up_calls: int = 0) -> float:
        """Return the mean time of a step over about `seconds`."""
        for _ in range(warm_up_calls):
            self.run()
        self.synchronize()
        start, call_count = time.perf_counter(), 0
        while call_count == 0 or time.perf_counter() - start < seconds:
            self.run()
            call_count += 1
            if call_count % 8 == 0:  # Otherwise the host would queue minutes of work.
                self.synchronize()
        self.synchronize()
        return (time.perf_counter() - start) / (call_count * self.step_count)


def build_runs(settings: dict[str, Any], run_count: int) -> list[Cell]:
    return [Cell.from_config({"k": 2 ** (i % 9), "seed": i} | settings) for i in range(run_count)]


def choose_pack_size(settings: dict[str, Any]) -> int:
    """Return the largest CPU pack that the planner would build for these runs."""
    from orchestrator.grid.expansion import read_grid  # Deferred: a GPU host may lack its imports.
    from orchestrator.planning.cost_model import SegmentGroup, get_max_cpu_pack_size
    from orchestrator.planning.plan import RunSegment

    (request,) = read_grid({"name": "benchmark", "cells": settings}).requests
    group = SegmentGroup(request.cell.pack_key, [RunSegment([request], 0)], None)
    return get_max_cpu_pack_size(group)


def build_pack_loop(runs: list[Cell], device: str) -> TrainingLoop:
    pack = Pack(runs, device)
    return TrainingLoop(pack.train_chunk, pack.chunk_size)
