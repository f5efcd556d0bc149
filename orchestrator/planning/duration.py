"""Estimates the wall time of a sweep on this machine, from the cost model and measurements."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.planning import calibration
from orchestrator.planning.baseline_costs import MissingBaselines, estimate_baseline_seconds
from orchestrator.planning.cost_model import is_modelled
from orchestrator.planning.cpu_calibration import get_interpreter_ratio, measure_step_ratio
from orchestrator.planning.packing import Hardware, PackSpec, Schedule, compute_makespan
from trainables.cell import PackKey
from trainables.models.backbone import Backbone

# The driver's times, on the machine to which the cost model was fitted.
_START_SECONDS, _REPORT_SECONDS = 6.0, 2.0
_CELL_SECONDS, _BASELINE_SECONDS = 0.002, 0.002
_TRANSFORMERS_SECONDS = 8.0
"""The driver imports the library, and then each worker does."""
_BUSY_FRACTION = 0.93
"""Ray, the driver and the checkpoints use the rest of the cores' time."""
_BALANCING_SECONDS = 3.0
"""The scheduler evens out the cores' work, up to about this difference."""
_THREAD_EXPONENT = 0.7
"""A trial on n cores is about n to this power times as fast as on one."""
_MAX_PROBED_SHAPES = 3
_MIN_SECONDS_FOR_PROBE = 15.0
"""With less modelled work, the error of a shape's ratio matters little beside the start-up."""

log = logging.getLogger(__name__)


def _probe_shapes(packs: Mapping[PackKey, Sequence[PackSpec]]) -> None:
    """Measure the ratios of the costliest shapes, unless they are cached or matter little."""
    seconds = {shape: sum(pack.seconds for pack in members) for shape, members in packs.items()}
    is_short = sum(seconds.values()) < _MIN_SECONDS_FOR_PROBE
    for shape in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MAX_PROBED_SHAPES]:
        measurements = calibration.read_measurements()
        key, pack = calibration.compute_shape_key(shape, 1, False), packs[shape][-1]
        is_minor = is_short or seconds[shape] < 0.1 * max(seconds.values())
        is_known = calibration.get_median_ratio(measurements, False) and is_modelled(shape)
        if key in measurements or (is_minor and is_known):
            continue
        try:
            ratio = measure_step_ratio([segment.requests[0].cell for segment in pack.segments])
        except Exception as error:  # `run` reports a plug-in's error.
            log.warning("Cannot time %s, so its estimate is rough: %r", pack.shape_name, error)
            continue
        if ratio:
            calibration.save_measurements({key: ratio})


def _estimate_cpu_packs(packs: Sequence[PackSpec]) -> list[float]:
    """A shape without a ratio has the median of this grid's similar shapes, or the machine's."""
    by_shape = defaultdict(list)
    for pack in packs:
        by_shape[pack.pack_key].append(pack)
    _probe_shapes(by_shape)
    measurements, durations = calibration.read_measurements(), []
    ratios = {s: measurements.get(calibration.compute_shape_key(s, 1, False)) for s in by_shape}
    family_ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for shape, ratio in ratios.items():
        family_ratios[shape.task.name, shape.model.name] += [ratio] if ratio else []
    default_ratio = calibration.get_median_ratio(measurements, False) or 1.0
    for shape, members in by_shape.items():
        similar = family_ratios[shape.task.name, shape.model.name]
        one_core_ratio = ratios[shape] or statistics.median(similar or [default_ratio])
        for cpus in {pack.cpus for pack in members}:
            key = calibration.compute_shape_key(shape, cpus, False)
            ratio = measurements.get(key, one_core_ratio / cpus**_THREAD_EXPONENT)
            durations += [ratio * pack.seconds for pack in members if pack.cpus == cpus]
    return durations


def _estimate_training_seconds(schedule: Schedule, hardware: Hardware) -> float | None:
    packs, device_count = schedule.packs, schedule.device_count
    if not packs:
        return 0.0
    if not schedule.is_on_gpu:
        durations = _estimate_cpu_packs(packs)
        balanced_seconds = max(sum(durations) / device_count, *durations)
        return min(compute_makespan(durations, device_count), balanced_seconds + _BALANCING_SECONDS)
    ratios = calibration.read_measurements()
    default_ratio = 1.0 if hardware.gpu.is_measured else calibration.get_median_ratio(ratios, True)
    if default_ratio is None:
        return None
    trial_seconds: dict[object, float] = {}
    for index, pack in enumerate(packs):
        key = calibration.compute_shape_key(pack.pack_key, pack.cpus, True)
        seconds = (pack.shared_trial or pack).seconds * ratios.get(key, default_ratio)
        trial_seconds.setdefault(pack.shared_trial or index, seconds)
    return compute_makespan(list(trial_seconds.values()), device_count)


def estimate_sweep_seconds(
    schedule: Schedule, baselines: MissingBaselines, hardware: Hardware
) -> float | None:
    """Return the time of `iclsweep run`, or None for a GPU that nothing is known about."""
    if not (schedule.packs or baselines.sample):
        return 0.0
    if (training_seconds := _estimate_training_seconds(schedule, hardware)) is None:
        return None
    baseline_seconds = baselines.multiplicity * estimate_baseline_seconds(baselines.sample)
    uses_transformers = any(isinstance(p.pack_key.model, Backbone) for p in schedule.packs)
    cell_count = sum(len(segment.requests) for pack in schedule.packs for segment in pack.segments)
    driver_seconds = _START_SECONDS + _REPORT_SECONDS + _CELL_SECONDS * cell_count
    driver_seconds += _BASELINE_SECONDS * baselines.multiplicity * len(baselines.sample)
    driver_seconds += _TRANSFORMERS_SECONDS * uses_transformers
    parallel_seconds = training_seconds + baseline_seconds / hardware.cpus
    return get_interpreter_ratio() * driver_seconds + parallel_seconds / _BUSY_FRACTION
