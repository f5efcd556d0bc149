"""Times a training step against transformers, JAX and the matrix products alone.

Each side has one single-threaded process on every core, and draws its own data. The sides are
timed in turns. Run it on an idle machine.
"""

import importlib.util
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from typing import NamedTuple

import torch
import transformers_peer
import typer
from workloads import LINEAR, MEANS, TrainingLoop, build_pack_loop, build_runs, choose_pack_size

from orchestrator.commands.console import print_table
from trainables.cell import Cell

D_10 = {"d": 10, "curriculum": False}
SMALL = {
    "normal means (4, 4, 4)": MEANS | {"m": 4},
    "normal means (16, 4, 4)": MEANS | {"m": 16},
    "normal means (8, 2, 2)": MEANS | {"m": 8, "l": 2, "h": 2},
}
"""`--variants` also compares these with `torch.compile` and `vmap`, and in every precision."""
WORKLOADS = SMALL | {
    "normal means (64, 4, 4)": MEANS | {"m": 64},
    "normal means (256, 4, 4)": MEANS | {"m": 256},
    "linear, d = 20, tiny": LINEAR | {"size": "tiny"},
    "linear, d = 20, small": LINEAR | {"size": "small"},
    "linear, d = 20, standard": LINEAR | {"size": "standard"},
    "normal means (24, 3, 2), n = 50, batch 7": MEANS
    | {"m": 24, "l": 3, "h": 2, "n": 50, "batch_size": 7},
    "normal means (48, 2, 8), n = 100": MEANS | {"m": 48, "l": 2, "h": 8, "n": 100},
    "normal means (16, 4, 4), dropout 0.1": MEANS | {"m": 16, "dropout": 0.1},
    "linear, d = 4, 8 points (32, 3, 2)": LINEAR | {"d": 4, "points": 8, "m": 32, "l": 3, "h": 2},
    "sparse, d = 10 (24, 4, 3)": D_10 | {"task": "sparse_regression", "m": 24, "l": 4, "h": 3},
    "ReLU, d = 10 (48, 2, 4), batch 20": D_10
    | {"task": "relu_network", "m": 48, "l": 2, "h": 4, "batch_size": 20},
    "tree, d = 10 (8, 3, 1)": D_10 | {"task": "decision_tree", "m": 8, "l": 3, "h": 1},
}
PRECISIONS = "fp32", "tf32", "bf16"
MATMUL_SIZE = 1024
"""The limit is the model's matmul FLOPs at the best rate of a square matmul of this size."""
MAX_JAX_FLOPS = 1e11
"""Of a step. With more, the sides' processes together would need over 24 GiB."""
CORES = sorted(os.sched_getaffinity(0))

loop: TrainingLoop  # The loop of this worker process.


class Entry(NamedTuple):
    side: str
    settings: dict
    run_count: int = 1


def build_loop(side: str, settings: dict, run_count: int) -> TrainingLoop:
    runs = build_runs(settings, run_count)
    if side in ("ours", "threads"):
        return build_pack_loop(runs, "cpu")
    if side == "jax":
        import jax_peer

        return jax_peer.build_loop(runs, "cpu")
    square = torch.randn(MATMUL_SIZE, MATMUL_SIZE)
    blocked = square.to_mkldnn()
    builders = {
        "eager": lambda: transformers_peer.build_eager_step(runs[0], "cpu"),
        "compile": lambda: transformers_peer.build_compiled_step(runs[0], "cpu"),
        "vmap": lambda: transformers_peer.build_stacked_step(runs[0], "cpu", run_count),
        "matmul": lambda: lambda: square @ square,
        "onednn": lambda: lambda: torch.nn.functional.linear(blocked, blocked),
    }
    return TrainingLoop(builders[side]())


def prepare_loop(entry: Entry, cores: list[int]) -> None:
    global loop
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    loop = build_loop(*entry)
    is_fast = loop.measure_step_seconds(1e-4) < 0.5
    if is_fast and entry.side in ("ours", "threads"):
        loop.measure_step_seconds(1e-4, warm_up_calls=9 // loop.step_count)  # Capture the step.


def measure_loop(seconds: float) -> float:
    return loop.measure_step_seconds(seconds)


class Timer(ExitStack):
    """The processes of each side, which isolate its heap and caches."""

    def __init__(self, seconds: float, round_count: int) -> None:
        super().__init__()
        self.seconds, self.round_count = seconds, round_count
        self.pools: dict[tuple, ProcessPoolExecutor] = {}

    def _prepare(self, entry: Entry, index: int) -> list[ProcessPoolExecutor]:
        core_sets = [CORES] if entry.side == "threads" else [[core] for core in CORES]
        keys = [(entry.side, index, *cores) for cores in core_sets]
        for key in set(keys) - set(self.pools):
            self.pools[key] = self.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        pools = [self.pools[key] for key in keys]
        pairs = zip(pools, core_sets, strict=True)
        for future in [pool.submit(prepare_loop, entry, cores) for pool, cores in pairs]:
            future.result()
        return pools

    def _measure(self, pools: list[ProcessPoolExecutor]) -> float:
        futures = [pool.submit(measure_loop, self.seconds) for pool in pools]
        return 1000 * statistics.harmonic_mean([future.result() for future in futures])

    def measure_sides(self, entries: list[Entry]) -> list[float]:
        """Return each entry's median milliseconds per model-step."""
        sides = [entry.side for entry in entries]
        for key in [key for key in self.pools if key[0] not in sides]:
            self.pools.pop(key).shutdown()  # It holds the previous workload's memory.
        groups = [self._prepare(e, sides[:i].count(e.side)) for i, e in enumerate(entries)]
        rounds = [list(map(self._measure, groups)) for _ in range(self.round_count)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return [median / entry.run_count for median, entry in zip(medians, entries, strict=True)]


def compare_with_peers(timer: Timer, settings: dict) -> list[object]:
    cell = Cell.from_config(settings)
    pack_size = choose_pack_size(settings)
    flops = cell.model.flops(cell.task.layout) * cell.training.batch_size
    entries = [Entry("ours", settings, pack_size)]
    entries += [Entry(side, settings) for side in ("eager", "matmul", "onednn")]
    entries += [Entry("ours" if pack_size > 1 else "threads", settings)]
    has_jax_peer = cell.task.name in (MEANS["task"], LINEAR["task"]) and not cell.model.dropout
    if has_jax_peer and flops < MAX_JAX_FLOPS and importlib.util.find_spec("optax"):
        entries += [Entry("jax", settings, count) for count in ((1, 9) if flops < 1e9 else (1,))]
    ours, eager, matmul, onednn, single, *jax_times = timer.measure_sides(entries)
    limit, jax = min(matmul, onednn) * flops / (2 * MATMUL_SIZE**3), min(jax_times, default=None)
    speedups = f"{eager / ours:.1f}x", jax and f"{jax / ours:.1f}x", f"{limit / ours:.0%}"
    alone = (single, None) if pack_size > 1 else (None, single)
    return [eager, jax, ours, pack_size, *speedups, *alone]


def compare_variants(timer: Timer, settings: dict) -> list[object]:
    pack_size = choose_pack_size(settings)
    entries = [Entry("compile", settings), Entry("vmap", settings, 9)]
    entries += [Entry("ours", settings | {"precision": p}, pack_size) for p in PRECISIONS]
    return list(timer.measure_sides(entries))


def main(only: str = "", variants: bool = False, seconds: float = 0.4, rounds: int = 5) -> None:
    """`--variants` needs a C++ compiler and minutes. The JAX columns need jax and optax."""
    workloads = {name: settings for name, settings in WORKLOADS.items() if only in name}
    with Timer(seconds, rounds) as timer:
        rows = []
        for name, settings in workloads.items():
            rows.append([name, *compare_with_peers(timer, settings)])
            print(*rows[-1], file=sys.stderr)  # The table follows in about ten minutes.
        header = "transformers ms", "JAX ms", "iclsweep ms", "pack", "over transformers", "over JAX"
        print_table(["(m, l, h)", *header, "of limit", "one run ms", "on all cores ms"], rows)
        if variants:
            rows = [[n, *compare_variants(timer, w)] for n, w in workloads.items() if n in SMALL]
            print_table(["(m, l, h)", "compile ms", "vmap ms", *PRECISIONS], rows)


if __name__ == "__main__":
    typer.run(main)
