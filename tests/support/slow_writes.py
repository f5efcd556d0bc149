"""A plug-in that checkpoints often, and trains and writes slowly while `~/gate/closed` exists.

A kill at a random time then often interrupts a write. Each process records its step count.
"""

import os
import time
from pathlib import Path

from orchestrator.execution import runner
from trainables.tasks.normal_means import NormalMeans
from trainables.training.pack import Pack

STEP_SECONDS, runner.CHECKPOINT_SECONDS = 0.4, 1.0
GATE_DIRECTORY = Path.home() / "gate"
_fsync, _train_chunk = os.fsync, Pack.train_chunk


def _fsync_with_delay(descriptor):
    time.sleep(0.15 * (GATE_DIRECTORY / "closed").exists())
    _fsync(descriptor)


def _train_and_count_steps(pack, max_steps):
    time.sleep(STEP_SECONDS * (GATE_DIRECTORY / "closed").exists())
    step_count = _train_chunk(pack, 1)
    with (GATE_DIRECTORY / f"{os.getpid()}.steps").open("a") as step_log:
        step_log.write("." * len(pack.runs))
    return step_count


os.fsync, Pack.train_chunk = _fsync_with_delay, _train_and_count_steps


class SlowTask(NormalMeans):
    pass
