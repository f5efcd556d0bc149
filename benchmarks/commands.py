"""Times the real commands end to end, on small and large grids. Run it on an idle machine."""

import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from joblib import cpu_count
from processes import ICLSWEEP, Timing, time_process, write_grid

from orchestrator.commands.console import print_table
from orchestrator.environment import build_ray_environment
from orchestrator.grid.source import SHIPPED_GRIDS

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.clusters import Cluster

BASE = {"task": "normal_means", "k": [2**i for i in range(10)]}
TRIVIAL = BASE | {"k": [1, 2, 4, 8], "m": 4, "l": 1, "h": 1, "epochs": 10}
TINY = BASE | {"m": 4, "l": 1, "h": 1, "n": 16, "epochs": [10, 20]}
HUGE = BASE | {"m": [8 * i for i in range(1, 11)], "l": list(range(1, 11)), "seed": [*range(100)]}
LONG = BASE | {"k": [2**i for i in range(9)], "m": 4, "seed": [0, 1, 2]}
BARE_RAY = """
import ray
ray.init("local", include_dashboard=False)
ray.get(ray.remote(lambda: __import__("torch").__name__).remote())
"""
ROUND_COUNT = 3

type Rows = Iterator[list[object]]


def time_new_sweep(grid: str, variables: dict[str, str] | None = None) -> Timing:
    shutil.rmtree("results", ignore_errors=True)
    return time_process(ICLSWEEP, "run", grid, variables=variables)


def time_interleaved(*timers: Callable[[], Timing]) -> list[float]:
    """Return each timer's median over `ROUND_COUNT` rounds."""
    rounds = [[timer().seconds for timer in timers] for _ in range(ROUND_COUNT)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def time_sweep(title: str, grid: str) -> list[object]:
    """The training time is the sweep's own, because a separate timing would add its noise."""
    timing = time_new_sweep(grid)
    (core_seconds,) = re.findall(r"training steps used ([\d.]+) core-seconds", timing.stderr)
    training_seconds, seconds = float(core_seconds) / cpu_count(), timing.seconds
    note = f"{seconds - training_seconds:.0f} s overhead, {training_seconds / seconds:.0%} training"
    return [title, seconds, note]


def time_start() -> Rows:
    grid, ray_variables = (
        write_grid("trivial", TRIVIAL),
        build_ray_environment(Path("home").resolve()),
    )
    script = f"import orchestrator, shutil; shutil.rmtree(orchestrator.run({grid!r}, 'python'))"
    time_new_sweep(grid)  # It compiles the kernels.
    bare, command, python = time_interleaved(
        lambda: time_process(sys.executable, "-c", BARE_RAY, variables=ray_variables),
        lambda: time_new_sweep(grid),
        lambda: time_process(sys.executable, "-c", script),
    )
    yield ["bare ray.init, with a worker that imports torch", bare]
    yield ["run, almost no training", command, f"{command / bare:.2f}x bare Ray"]
    yield ["orchestrator.run, almost no training", python, f"{python / bare:.2f}x bare Ray"]


def time_quickstart() -> Rows:
    yield (row := time_sweep("run quickstart", "quickstart"))
    seconds = time_new_sweep(
        "quickstart", os.environ | {"NUMBA_CACHE_DIR": str(Path("kernels").resolve())}
    ).seconds
    yield ["run quickstart, compiling the kernels", seconds, f"{seconds - row[1]:.0f} s more"]
    yield ["run quickstart, again", time_process(ICLSWEEP, "run", "quickstart").seconds]
    yield ["status, quickstart", time_process(ICLSWEEP, "status", "results/quickstart").seconds]
    yield ["--help", time_process(ICLSWEEP, "--help").seconds]


def time_plans() -> Rows:
    for title, grid in (
        ("plan capacity", "capacity"),
        ("plan, 100,000 cells", write_grid("huge", HUGE)),
    ):
        variables = os.environ | {"XDG_CACHE_HOME": str(Path(f"cache-{grid}").resolve())}
        timer = partial(time_process, ICLSWEEP, "plan", grid, variables=variables)
        note = f"{timer().seconds:.1f} s with an empty calibration cache"
        yield [title, *time_interleaved(timer), note]


def write_tiny_grid(cell_count: int) -> str:
    cells = TINY | {"seed": [*range(cell_count // 20)]}
    return write_grid(f"tiny{cell_count}", cells, evaluate={"samples": 64})


def time_tiny_cells(cell_count: int) -> Rows:
    seconds, peak_bytes, *_ = time_new_sweep(write_tiny_grid(cell_count))
    store = Path(f"results/tiny{cell_count}")
    note = (
        f"driver {peak_bytes / 2**20:,.0f} MiB, {len(list(store.rglob('*.parquet')))} Parquet files"
    )
    yield [f"run, {cell_count:,} tiny cells", seconds, note]
    yield [f"status, {cell_count:,} cells", time_process(ICLSWEEP, "status", store).seconds]


def time_job(grid: Path) -> Rows:
    """Time `ray job submit`, excluding the head's start-up."""
    head = Cluster(Path(tempfile.mkdtemp(dir=".")).resolve())
    del head.environment["RAY_worker_niceness"]  # Only the tests change Ray's default.
    with head.run_head(cpu_count()):
        head.write_grid(grid.name, grid.read_text())
        start = time.perf_counter()
        head("ray", "job", "submit", f"./{grid.name}")
        seconds = time.perf_counter() - start
    yield [f"ray job submit {grid.name}", seconds]


def time_long_sweep() -> Rows:
    yield time_sweep("run, 27 runs of 100,000 steps", write_grid("long", LONG))


DEFAULT_GROUPS: dict[str, Callable[[], Rows]] = {
    "start": time_start,
    "quickstart": time_quickstart,
    "plan": time_plans,
    "cells": partial(time_tiny_cells, 1000),
    "job": partial(time_job, SHIPPED_GRIDS / "quickstart.yaml"),
}
LONG_GROUPS: dict[str, Callable[[], Rows]] = {
    "many-cells": partial(time_tiny_cells, 10_000),
    "many-cells-job": lambda: time_job(Path(write_tiny_grid(10_000))),
    "long": time_long_sweep,
}


def main(groups: Annotated[list[str] | None, typer.Argument()] = None, long: bool = False) -> None:
    """GROUPS selects rows. The default is start, quickstart, plan, cells and job.

    `--long` adds many-cells, many-cells-job and long, which take minutes each.
    """
    timers = DEFAULT_GROUPS | LONG_GROUPS
    if unknown := set(groups or ()) - timers.keys():
        raise typer.BadParameter(f"unknown group {min(unknown)!r}; choose from {', '.join(timers)}")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        names = dict.fromkeys([*(groups or DEFAULT_GROUPS), *(LONG_GROUPS if long else ())])
        rows = [row for name in names for row in timers[name]()]
    print_table(["command", "seconds", ""], rows)


if __name__ == "__main__":
    typer.run(main)
