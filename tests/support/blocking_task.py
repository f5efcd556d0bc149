"""A task plug-in whose trials register, then train slowly while `~/gate/closed` exists."""

import json
import os
import time
from pathlib import Path

import psutil

from trainables.tasks.normal_means import NormalMeans

_is_registered = False


class BlockingTask(NormalMeans):
    def during(self, step):
        gate_directory = Path.home() / "gate"
        is_trial = psutil.Process().cmdline()[0].startswith("ray::")
        is_training = step > 10 and step.bit_count() > 1  # A fingerprint asks for powers of 2.
        if is_training and is_trial and (gate_directory / "closed").exists():
            _register_trial(gate_directory)
            time.sleep(0.3)
        return self


def _register_trial(gate_directory):
    global _is_registered
    if _is_registered:
        return
    import ray

    context = ray.get_runtime_context()
    metadata = {
        "pid": os.getpid(),
        "title": psutil.Process().cmdline()[0],
        "node": context.get_node_id(),
        "gpu_fraction": context.get_assigned_resources().get("GPU"),
        "gpu_ids": list(map(str, ray.get_gpu_ids())),
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    (partial := gate_directory / str(os.getpid())).write_text(json.dumps(metadata))
    partial.rename(partial.with_suffix(".json"))
    _is_registered = True
