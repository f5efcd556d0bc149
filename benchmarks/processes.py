"""What the benchmarks of commands share: a timer for a process, and grid files."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ICLSWEEP = Path(sys.executable).with_name("iclsweep")


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    """The memory of the main process."""
    stdout: str
    stderr: str


def time_process(*command: object, variables: dict[str, str] | None = None) -> Timing:
    """Run `command` to its end. `variables` replaces the environment."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=variables)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                process.wait(0.2)
        seconds = time.perf_counter() - start
        stdout.seek(0), stderr.seek(0)
        assert process.wait() == 0, stderr.read()
        return Timing(seconds, peak_bytes, stdout.read(), stderr.read())


def write_grid(name: str, cells: dict, **sections: object) -> str:
    Path(f"{name}.yaml").write_text(json.dumps({"cells": cells, **sections}))
    return f"{name}.yaml"
