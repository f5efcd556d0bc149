"""Estimates time, memory and disk space from a sweep's shapes."""

import functools
import itertools
import math
import operator
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from orchestrator.eval_spec import EvalSpec
from orchestrator.grid.expansion import CellRequest
from orchestrator.planning.gpu_calibration import GpuProfile
from orchestrator.planning.plan import Plan, RunSegment
from orchestrator.planning.sharing import PackLoad
from trainables.cell import PackKey
from trainables.models.module import ModuleModel
from trainables.models.transformer import Transformer
from trainables.ops.backend import MAX_SAVED_WEIGHTS
from trainables.tasks.base import Task
from trainables.training.state import LOSS_WINDOW

_CACHE_BYTES = 9 * 2**20
"""A CPU pack with more activations takes up to a quarter longer for each run."""
_MAX_CPU_PACK_BYTES = 64 * 2**20
_MIN_CPU_PACK_SECONDS = 2.0
"""A shorter pack loses more to the start of its trial than a larger one does to cache misses."""
_TRIAL_SECONDS = 0.25
"""The time to start a trial in a running process, and to capture its step."""
_MAX_CPU_PACK_RUNS = 64
_MAX_GPU_PACK_RUNS = 512
_MAX_GPU_STATE_BYTES = 4 * 2**30  # A checkpoint holds the whole state in pinned host memory.
_IDLE_FRACTION_OF_LATENCY = 0.42
"""Of a step's fixed time, the part in which other streams use the GPU."""
_MATMUL_COST = {"fp32": 4.7, "tf32": 0.8, "bf16": 0.35}
"""The time of a model's products at each precision, relative to a large TF32 product's rate."""


def _count_state_bytes(shape: PackKey, state_key_count: int = 2) -> int:
    """Return the size of one run's weights and optimizer state. The default count is Adam's."""
    return 4 * (1 + state_key_count) * shape.model.n_parameters(shape.task.layout)


def estimate_run_bytes(shape: PackKey, on_gpu: bool) -> int:
    """Return the size of the activations, plus twice the state's for gradients and temporaries."""
    task, model, batch_size, _ = shape
    float_count = model.activations(task.layout)
    # The CPU kernels save attention weights only if they are small. A GPU may not use its kernels.
    score_count = model.l * model.h * task.layout.length**2
    if on_gpu:
        float_count += 4 * score_count
    elif model.h * task.layout.length <= MAX_SAVED_WEIGHTS:
        float_count += score_count
    return 4 * batch_size * float_count + 2 * _count_state_bytes(shape)


def get_max_cpu_pack_size(group: "SegmentGroup") -> int:
    seconds_per_run = group.cumulative_seconds[-1] / len(group.segments)
    run_count = max(_CACHE_BYTES / group.run_bytes, _MIN_CPU_PACK_SECONDS / seconds_per_run)
    if isinstance(group.shape.model, ModuleModel):  # Its overhead per step outweighs cache misses.
        run_count = _MAX_CPU_PACK_RUNS
    return max(1, int(min(run_count, _MAX_CPU_PACK_RUNS, _MAX_CPU_PACK_BYTES / group.run_bytes)))


def get_max_gpu_pack_size(shape: PackKey, available_bytes: float) -> int:
    """Return the run limit. Half of the memory is for graph capture, autotuning and evaluation."""
    if not shape.model.is_vectorized(shape.task.layout, on_gpu=True):
        return 1  # A loop over the runs would serialise launches that separate trials overlap.
    state_bytes = _count_state_bytes(shape)
    run_count = int(available_bytes / (2 * estimate_run_bytes(shape, on_gpu=True)))
    return max(1, min(_MAX_GPU_PACK_RUNS, _MAX_GPU_STATE_BYTES // state_bytes, run_count))


class _StepCost(NamedTuple):
    """The terms of one training step's time, in seconds."""

    per_pack: float
    per_run: float
    per_prompt: float


def is_modelled(shape: PackKey) -> bool:
    """Return whether a step runs only built-in code on the CPU kernels, which the model fits."""
    return shape.has_built_in_fp32_model and not shape.task.is_plug_in


def _estimate_cpu_step(shape: PackKey) -> _StepCost:
    """The constants are from random shapes on one Zen 3 core. Calibration rescales the result."""
    task, model, _, _ = shape
    layout, has_scores = task.layout, isinstance(model, Transformer | ModuleModel)
    per_pack, per_run = 1e-4, 2e-9 * model.n_parameters(layout)
    if isinstance(model, ModuleModel):
        per_pack += (3e-3 if model.is_vectorized(layout) else 1e-3) * model.l
        per_run += (0 if model.is_vectorized(layout) else 1e-3) * model.l
    score_count = has_scores * model.l * model.h * layout.length**2 * (0.6 if model.causal else 1)
    per_prompt = 1.1e-11 * model.flops(layout) + 1.5e-9 * model.activations(layout)
    per_prompt += (2.5e-9 if model.dropout else 1e-9) * score_count
    return _StepCost(per_pack, per_run, per_prompt + 1.7e-8 * layout.length * layout.inputs)


def _get_stage(shape: PackKey, step: int) -> PackKey:
    """Return the shape at `step` of a built-in task's curriculum."""
    return shape if shape.task.is_plug_in else shape._replace(task=shape.task.during(step))


def estimate_cpu_step_seconds(shape: PackKey, run_count: int) -> float:
    """Return the time of a pack's first step on one core."""
    cost = _estimate_cpu_step(_get_stage(shape, 0))
    return cost.per_pack + run_count * (cost.per_run + shape.batch_size * cost.per_prompt)


def _estimate_gpu_step(shape: PackKey, gpu: GpuProfile) -> _StepCost:
    """Model a step as kernel latency, products, and memory traffic for activations and state.

    The constants are a least-squares fit to the step times of `docs/results/speed.md`.
    """
    task, model, _, precision = shape
    layer_launch_count = (120 if isinstance(model, ModuleModel) else 24) + 0.53 * model.m
    matmul_seconds = _MATMUL_COST[precision] * model.flops(task.layout) / gpu.tf32_flops
    activation_bytes = (15 if precision == "bf16" else 30) * model.activations(task.layout)
    return _StepCost(
        per_pack=(24 + layer_launch_count * model.l) * gpu.launch_seconds,
        per_run=2.4 * _count_state_bytes(shape) / gpu.bytes_per_second,
        per_prompt=matmul_seconds + activation_bytes / gpu.bytes_per_second,
    )


def _estimate_eval_seconds(spec: EvalSpec, task: Task, seconds_per_prompt: float) -> float:
    """Return the time to score one cell. `seconds_per_prompt` includes a backward pass."""
    seconds = 0.011
    for distribution, lengths in spec.lengths.items():
        value_count = spec.samples * len(lengths) * _count_outputs_per_length(task)
        seconds += _count_pairs(spec, distribution) * (2.5e-4 + 2.2e-8 * value_count)
        seconds += 0.35 * spec.samples * seconds_per_prompt
    return seconds


def _count_pairs(spec: EvalSpec, distribution: str) -> int:
    """Return the number of pairs among the baselines, the model and the target."""
    return math.comb(len(spec.baselines[distribution]) + 2, 2)


def _count_outputs_per_length(task: Task) -> int:
    return task.layout.length // task.layout.stride * task.layout.outputs // len(task.lengths)


class SegmentGroup:
    """Segments that can share a pack, shortest first. A pack is a slice `[start:stop]` of them."""

    def __init__(self, shape: PackKey, segments: list[RunSegment], gpu: GpuProfile | None) -> None:
        self.segments = sorted(segments, key=operator.attrgetter("steps"))
        self.shape, self.run_bytes = shape, estimate_run_bytes(shape, on_gpu=gpu is not None)
        self.step_counts = [segment.steps for segment in self.segments]

        def estimate_step(stage: PackKey) -> _StepCost:
            return _estimate_gpu_step(stage, gpu) if gpu else _estimate_cpu_step(stage)

        cost, first_step = estimate_step(shape), self.segments[0].start_step or 0
        steps = (first_step + (2 * i + 1) * self.step_counts[-1] // 16 for i in range(8))
        stages = (_get_stage(shape, step) for step in steps)
        per_prompt = statistics.fmean(
            cost.per_prompt if s.task is shape.task else estimate_step(s).per_prompt for s in stages
        )
        self.overhead_seconds = cost.per_pack
        self.step_seconds = cost.per_run + shape.batch_size * per_prompt
        estimate_eval = functools.cache(
            lambda spec: _estimate_eval_seconds(spec, shape.task, cost.per_prompt)
        )
        durations = (
            step_count * self.step_seconds
            + sum([estimate_eval(r.eval_spec) for r in segment.requests])
            for segment, step_count in zip(self.segments, self.step_counts, strict=True)
        )
        self.cumulative_seconds = [0.0, *itertools.accumulate(durations)]
        self.cumulative_cells = [0, *itertools.accumulate(len(s.requests) for s in self.segments)]

    @property
    def total_seconds(self) -> float:
        """The time of all segments as one pack."""
        return self.estimate_seconds(0, len(self.segments))

    def count_cells(self, start: int, stop: int) -> int:
        return self.cumulative_cells[stop] - self.cumulative_cells[start]

    def split_evenly(self, pack_count: int) -> list[tuple[int, int]]:
        bounds = [len(self.segments) * i // pack_count for i in range(pack_count + 1)]
        return list(itertools.pairwise(bounds))

    def estimate_seconds(self, start: int, stop: int) -> float:
        overhead = _TRIAL_SECONDS + self.step_counts[stop - 1] * self.overhead_seconds
        return overhead + self.cumulative_seconds[stop] - self.cumulative_seconds[start]

    def estimate_gpu_load(self, start: int, stop: int) -> PackLoad:
        """Half of the memory is for graph capture, autotuning and evaluation."""
        latency_seconds = self.step_counts[stop - 1] * self.overhead_seconds
        return PackLoad(
            self.estimate_seconds(start, stop),
            _IDLE_FRACTION_OF_LATENCY * latency_seconds,
            2 * (stop - start) * self.run_bytes,
        )


_ROW_BYTES, _LOSS_ROW_BYTES, _LAYER_HEADER_BYTES, _BLOCK_BYTES = 90, 12, 1000, 4096


def estimate_disk_bytes(plan: Plan) -> int:
    """Return an upper bound: baselines are counted per k and seed, even if they share a file."""
    groups: dict[tuple[int, ...], list[CellRequest]] = defaultdict(list)
    for request in plan.requests:  # Cells share these objects.
        groups[id(request.cell.task), id(request.cell.model), id(request.eval_spec)].append(request)
    total = plan.steps // LOSS_WINDOW * _LOSS_ROW_BYTES
    problems: dict[object, set[object]] = defaultdict(set)
    for requests in groups.values():
        cell, eval_spec = requests[0].cell, requests[0].eval_spec
        weight_bytes = 4 * cell.model.n_parameters(cell.task.layout)
        runs = {request.cell.run_id: request.cell for request in requests}.values()
        file_count = len(requests) if eval_spec.keeps_all_weights else len(runs)
        total += file_count * _round_to_block(weight_bytes + _LAYER_HEADER_BYTES * cell.model.l)
        total += len(requests) * _estimate_row_count(eval_spec) * _ROW_BYTES
        key_counts = Counter([len(run.training.optimizer.state_keys) for run in runs])
        for key_count, run_count in key_counts.items():
            total += run_count * _round_to_block(_count_state_bytes(cell.pack_key, key_count))
        seen = problems[cell.task, eval_spec]
        new = {(run.training.k, run.training.seed, run.training.pool_seed) for run in runs} - seen
        total += len(new) * _estimate_baseline_bytes(requests[0])
        seen |= new
    return total


def _round_to_block(byte_count: int) -> int:
    return (byte_count // _BLOCK_BYTES + 1) * _BLOCK_BYTES


def _estimate_row_count(eval_spec: EvalSpec) -> int:
    """Estimate one cell's rows in `pairs` and `projections`, the two largest tables."""
    row_count = 0
    for distribution, lengths in eval_spec.lengths.items():
        estimator_count = len(eval_spec.baselines[distribution]) + 1
        row_count += len(lengths) * _count_pairs(eval_spec, distribution)
        row_count += eval_spec.projections * estimator_count // 4
    return row_count


def _estimate_baseline_bytes(request: CellRequest) -> int:
    spec, width = request.eval_spec, _count_outputs_per_length(request.cell.task)
    return sum(
        len(spec.baselines[distribution]) * _round_to_block(4 * spec.samples * len(lengths) * width)
        for distribution, lengths in spec.lengths.items()
    )
