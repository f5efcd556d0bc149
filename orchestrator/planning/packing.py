"""Partitions run segments into packs, and assigns CPUs and a GPU fraction to each.

Large packs minimise the overhead per step, and many packs keep every core busy. Several partitions
are therefore simulated with the cost model, and the one with the shortest makespan is selected.
Processes on one GPU are time-sliced, so a shape is split across GPUs but never within one.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rich.filesize import decimal

from orchestrator.errors import UsageError
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.planning.cost_model import (
    SegmentGroup,
    get_max_cpu_pack_size,
    get_max_gpu_pack_size,
    is_modelled,
)
from orchestrator.planning.gpu_calibration import CUDA_CONTEXT_BYTES, GpuProfile
from orchestrator.planning.plan import RunSegment
from orchestrator.planning.sharing import PackLoad, SharedTrial, combine_loads, group_packs
from trainables.cell import PackKey
from trainables.ops.backend import NUMBA, get_override

_AUTO_GPU_FRACTIONS = (0.125, 0.25, 0.5, 1.0)
_MAX_TIME_FRACTION_OF_ONLY_GPU = 0.5
"""It leaves capacity for other trials, which compile and score while the longest one trains."""
_RESOURCE_SCALE = 10_000  # Ray represents resources in ten-thousandths.
_MIN_STEP_SECONDS_FOR_THREADS = 0.02
_MAX_SIMULATED_PACKS = 200
"""For each device. With more, smaller packs would gain next to nothing."""
_MIN_SECONDS_FOR_DEVICE = 600.0
"""The work that justifies requesting one more device, since a new node takes minutes to start."""


type _Span = tuple[SegmentGroup, int, int]
"""A pack, as the start and stop of a group's segments."""


@dataclass(frozen=True)
class Hardware:
    cpus: int
    gpus: int = 0
    gpu: GpuProfile = field(default_factory=GpuProfile)
    """The profile of the GPU with the least memory."""
    node_cpus: int = 1
    """The cores of the smallest node."""
    cpus_per_gpu: float = 1.0
    """The minimum over the GPU nodes."""
    node_bytes: float = math.inf
    """The memory of the largest node."""
    max_gpu_bytes: int = 0
    """The memory of the largest GPU, if it exceeds that of `gpu`."""

    @property
    def largest_gpu_bytes(self) -> int:
        return max(self.gpu.memory_bytes, self.max_gpu_bytes)


@dataclass(frozen=True)
class PackSpec:
    """The segments of one pack, and the resources of its Tune trial."""

    segments: list[RunSegment]
    seconds: float
    """The cost model's estimate."""
    cpus: float
    gpu_fraction: float
    min_gpu_bytes: int = 0
    """The pack is not placed on a GPU with less memory."""
    shared_trial: SharedTrial | None = None

    def fit_to(self, hardware: Hardware) -> "PackSpec":
        """Return a copy whose resource request every node of `hardware` can satisfy."""
        if not self.gpu_fraction:
            return replace(self, cpus=min(self.cpus, hardware.node_cpus))
        cpus_per_trial = hardware.cpus_per_gpu / count_trials_per_gpu(self.gpu_fraction)
        return replace(
            self,
            cpus=min(1.0, math.floor(cpus_per_trial * _RESOURCE_SCALE) / _RESOURCE_SCALE),
            min_gpu_bytes=min(self.min_gpu_bytes, hardware.largest_gpu_bytes),
        )

    @property
    def pack_key(self) -> PackKey:
        return self.segments[0].requests[0].cell.pack_key

    @property
    def is_divisible(self) -> bool:
        """Whether smaller packs would compute bit-identical results, as the CPU kernels do."""
        optimizers = (segment.requests[0].cell.optimizer for segment in self.segments)
        is_built_in = is_modelled(self.pack_key) and not any(o.is_plug_in for o in optimizers)
        return len(self.segments) > 1 and is_built_in and get_override() in (None, NUMBA)

    @property
    def may_stop_early(self) -> bool:
        return any(segment.requests[0].cell.training.early_stopping for segment in self.segments)

    @property
    def seconds_per_cell(self) -> float:
        return self.seconds / sum([len(segment.requests) for segment in self.segments])

    @property
    def shape_name(self) -> str:
        task, model = self.pack_key[:2]
        return f"{task.name} m{model.m} l{model.l} h{model.h}"

    @property
    def name(self) -> str:
        k_values = [segment.requests[0].cell.training.k for segment in self.segments]
        k_range = "-".join(f"{k:.0f}" for k in sorted({min(k_values), max(k_values)}))
        return f"{self.shape_name} k{k_range}"


@dataclass(frozen=True)
class Schedule:
    packs: list[PackSpec]
    """On CPUs in ascending order of `seconds_per_cell`, which completes the most cells earliest.

    On GPUs the longest trial is first, because no trial is paused for one that would end last.
    """
    slot_count: int
    """The maximum number of concurrent trials."""
    device_count: int
    """The number of cores or GPUs across which the packs' time is divided."""
    is_on_gpu: bool


def count_trials_per_gpu(fraction: float) -> int:
    """Return floor(1 / `fraction`): Ray does not combine the remainders of different GPUs."""
    return _RESOURCE_SCALE // int(fraction * _RESOURCE_SCALE + 1e-6)


def estimate_total_seconds(segments: Sequence[RunSegment], gpu: GpuProfile | None) -> float:
    """Return the time on one `gpu`, or on one core if it is None."""
    return sum(group.total_seconds for group in _group_segments(segments, gpu))


def count_target_devices(seconds: float, max_trials: int, resources: ResourcesConfig) -> int:
    """Return the number of GPUs or cores to request for `seconds` of work on one of them."""
    target_count = resources.scale_to or int(seconds / _MIN_SECONDS_FOR_DEVICE)
    return min(max_trials, max(1, target_count))


def build_schedule(
    segments: Sequence[RunSegment], resources: ResourcesConfig, hardware: Hardware
) -> Schedule:
    if resources.gpu and not hardware.gpus:
        raise UsageError(
            f"resources.gpu is {resources.gpu:g}, but there is no GPU that torch can use, and no "
            "autoscaler adds one. Use `gpu: auto` or `gpu: 0`."
        )
    on_gpu = hardware.gpus > 0 and resources.gpu != 0
    # `gpu: auto` places no more trials on a GPU than there are cores per GPU.
    fractions = [f for f in _AUTO_GPU_FRACTIONS if f * hardware.cpus_per_gpu >= 1 or f == 1]
    fractions = [resources.gpu] if resources.gpu else fractions
    device_count = hardware.gpus if on_gpu else hardware.cpus
    groups = _group_segments(segments, hardware.gpu if on_gpu else None)
    for group in groups:
        _require_memory(group, hardware, on_gpu)

    def count_min_packs(group: SegmentGroup) -> int:
        if on_gpu:
            available_bytes = fractions[-1] * hardware.gpu.memory_bytes - CUDA_CONTEXT_BYTES
            max_size = get_max_gpu_pack_size(group.shape, available_bytes)
        else:
            max_size = get_max_cpu_pack_size(group)
        pack_size = (resources.pack or max_size) if group.shape.model.packs else 1
        return math.ceil(len(group.segments) / pack_size)

    pack_counts = list(map(count_min_packs, groups))
    if resources.pack is None and 0 < sum(pack_counts) < _MAX_SIMULATED_PACKS * device_count:
        # Ray fills one GPU before the next, so a fixed fraction needs a pack for each slot.
        has_fixed_slots = resources.gpu and hardware.gpus > 1
        target_count = device_count * (count_trials_per_gpu(fractions[0]) if has_fixed_slots else 1)
        candidates = _list_partitions(groups, pack_counts, target_count)
        pack_counts = min(
            candidates, key=lambda counts: _simulate_partition(groups, counts, target_count, on_gpu)
        )
    spans = _list_spans(groups, pack_counts)
    if on_gpu:
        packs = _build_gpu_packs(spans, fractions, hardware)
    else:
        packs = [_build_cpu_pack(*span, len(spans), hardware) for span in spans]
        packs.sort(key=lambda pack: pack.seconds_per_cell)
    smallest_fraction = min((pack.gpu_fraction for pack in packs), default=fractions[0])
    slot_count = device_count * (count_trials_per_gpu(smallest_fraction) if on_gpu else 1)
    return Schedule(packs, slot_count, device_count, on_gpu)


def _list_spans(groups: list[SegmentGroup], pack_counts: list[int]) -> list[_Span]:
    pairs = zip(groups, pack_counts, strict=True)
    return [(group, *span) for group, count in pairs for span in group.split_evenly(count)]


def _build_cpu_pack(
    group: SegmentGroup, start: int, stop: int, pack_count: int, hardware: Hardware
) -> PackSpec:
    is_threaded = group.step_seconds * (stop - start) > _MIN_STEP_SECONDS_FOR_THREADS
    cpus = max(1, hardware.cpus // pack_count) if is_threaded else 1.0
    pack = PackSpec(group.segments[start:stop], group.estimate_seconds(start, stop), cpus, 0.0)
    return pack.fit_to(hardware) if cpus > 1 else pack


def _build_gpu_packs(
    spans: list[_Span], fractions: list[float], hardware: Hardware
) -> list[PackSpec]:
    loads = [group.estimate_gpu_load(start, stop) for group, start, stop in spans]
    gpu_seconds = sum(load.seconds for load in loads) / hardware.gpus
    has_only_gpu = hardware.gpus == 1 and len(loads) > 1

    def choose_fraction(load: PackLoad) -> float:
        """Reserving a trial's fraction of a GPU's time, too, spreads the trials over all GPUs."""
        memory_fraction = (CUDA_CONTEXT_BYTES + load.byte_count) / hardware.gpu.memory_bytes
        time_fraction = load.seconds / gpu_seconds
        if has_only_gpu:
            time_fraction = min(time_fraction, _MAX_TIME_FRACTION_OF_ONLY_GPU)
        min_fraction = max(memory_fraction, time_fraction)
        return next((f for f in fractions if f >= min_fraction), fractions[-1])

    shared_trials: dict[int, SharedTrial] = {}
    max_bytes = fractions[-1] * hardware.gpu.memory_bytes - CUDA_CONTEXT_BYTES
    for indices in group_packs(loads, gpu_seconds, max_bytes):
        total = combine_loads([loads[index] for index in indices])
        shared_trials |= dict.fromkeys(indices, SharedTrial(total.seconds, choose_fraction(total)))
    packs = []
    for index, ((group, start, stop), load) in enumerate(zip(spans, loads, strict=True)):
        pack = PackSpec(
            group.segments[start:stop],
            load.seconds,
            cpus=1.0,
            gpu_fraction=choose_fraction(load),
            min_gpu_bytes=CUDA_CONTEXT_BYTES + group.run_bytes,
            shared_trial=shared_trials.get(index),
        )
        packs.append(pack.fit_to(hardware))
    return sorted(packs, key=lambda pack: (-(pack.shared_trial or pack).seconds, -pack.seconds))


def _require_memory(group: SegmentGroup, hardware: Hardware, on_gpu: bool) -> None:
    """Raise `UsageError` if even half of a run's approximate size exceeds the memory."""
    if on_gpu and not hardware.gpu.is_measured:
        return
    capacity = hardware.largest_gpu_bytes if on_gpu else hardware.node_bytes
    if group.run_bytes / 2 > capacity and group.step_counts[-1]:
        task, model, batch_size, _ = group.shape
        raise UsageError(
            f"one run of {task.name} with m = {model.m}, l = {model.l}, h = {model.h} and "
            f"batch_size = {batch_size} needs about {decimal(group.run_bytes)}, but "
            f"the largest {'GPU' if on_gpu else 'node'} has {decimal(int(capacity))}. "
            "Reduce m, l, batch_size or the prompt length."
        )


def _group_segments(segments: Sequence[RunSegment], gpu: GpuProfile | None) -> list[SegmentGroup]:
    groups: dict[tuple[PackKey, int | None], list[RunSegment]] = defaultdict(list)
    for key, members in itertools.groupby(
        segments, lambda s: (s.requests[0].cell.pack_key, s.start_step)
    ):
        groups[key] += members  # Neighbours compare faster than they hash.
    return [SegmentGroup(shape, members, gpu) for (shape, _), members in groups.items()]


def _list_partitions(
    groups: list[SegmentGroup], min_counts: list[int], slot_count: int
) -> list[list[int]]:
    """Return distinct candidates, each with a pack count per group of at least `min_counts`."""
    max_counts = [len(group.segments) for group in groups]
    candidates = [min_counts, [math.ceil(count / slot_count) * slot_count for count in min_counts]]
    slot_seconds = sum(group.cumulative_seconds[-1] for group in groups) / slot_count
    for scale in (0.7, 1, 1.4, 2, 3, 4, 6, 8):
        counts = [math.ceil(g.cumulative_seconds[-1] / slot_seconds * scale) for g in groups]
        candidates.append(counts)
    clamped = (tuple(map(min, max_counts, map(max, min_counts, c))) for c in candidates)
    return list(map(list, dict.fromkeys(clamped)))


def _simulate_partition(
    groups: list[SegmentGroup], counts: list[int], slot_count: int, on_gpu: bool
) -> float:
    """Return the makespan if each group is split into its number of packs in `counts`."""
    spans = _list_spans(groups, counts)
    packs = [(group.estimate_seconds(*span), group.count_cells(*span)) for group, *span in spans]
    packs.sort(key=lambda pack: -pack[0] if on_gpu else pack[0] / pack[1])
    return compute_makespan([seconds for seconds, _ in packs], slot_count)


def compute_makespan(durations: Sequence[float], slot_count: int) -> float:
    """Return the time at which the last trial ends, if each starts as soon as a slot is free."""
    end_times = [0.0] * min(slot_count, len(durations))
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)
