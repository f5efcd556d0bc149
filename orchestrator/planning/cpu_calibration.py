"""Times a few training steps, and the interpreter, on this machine."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

from orchestrator.evaluation.baselines import use_one_thread
from orchestrator.planning import calibration
from orchestrator.planning.cost_model import estimate_cpu_step_seconds
from trainables.cell import Cell
from trainables.training.pack import Pack

_INTERPRETER_SECONDS = 1.2e-3
"""The time of `_run_interpreter_workload` on the machine to which the cost model was fitted."""
_MAX_STEP_SECONDS = 0.04
"""A slower step is timed with a smaller batch."""
_WARM_UP_STEPS, _MAX_WARM_UP_SECONDS = 12, 0.5
"""A pack replays its step after that many."""
_TIMING_SECONDS, _MAX_TIMED_STEPS = 0.2, 25


def measure_seconds(action: Callable[[], object], min_seconds: float = 0.0) -> float:
    """Return a call's median CPU time, which other processes affect less than its wall time."""
    durations: list[float] = []
    while not durations or sum(durations) < min_seconds:
        start = time.thread_time()
        action()
        durations.append(time.thread_time() - start)
    return statistics.median(durations)


def measure_step_ratio(cells: Sequence[Cell]) -> float | None:
    """Return the time of one step of a pack of `cells` on one core, over its modelled time.

    Return None if the model is so large that even one prompt would take long, and much memory.
    """
    scale = _MAX_STEP_SECONDS / estimate_cpu_step_seconds(cells[0].pack_key, len(cells))
    if scale < 1:
        batch_size = math.ceil(scale * cells[0].training.batch_size)
        cells = [cell.with_settings(batch_size=batch_size) for cell in cells]
    if (
        modelled_seconds := estimate_cpu_step_seconds(cells[0].pack_key, len(cells))
    ) > 10 * _MAX_STEP_SECONDS:
        return None
    with use_one_thread():
        pack = Pack(cells)
        train = partial(pack.train_steps, step_count := min(pack.chunk_size, _MAX_TIMED_STEPS))
        train()  # It loads or compiles the kernels.
        deadline = time.thread_time() + _MAX_WARM_UP_SECONDS
        while pack.step < _WARM_UP_STEPS and time.thread_time() < deadline:
            train()
        return measure_seconds(train, _TIMING_SECONDS) / step_count / modelled_seconds


def _run_interpreter_workload() -> None:
    sorted({f"{number:x}": math.sqrt(number) for number in range(5000)}.items())


def get_interpreter_ratio() -> float:
    """Return the time of Python code, over that on the machine to which the model was fitted."""
    if (ratio := calibration.read_measurements().get("interpreter")) is None:
        ratio = measure_seconds(_run_interpreter_workload, _TIMING_SECONDS) / _INTERPRETER_SECONDS
        calibration.save_measurements({"interpreter": ratio})
    return ratio
