"""`make gpu-check`: agreement of CUDA with the CPU, then speed beside the peers. It needs no Ray.

Worker processes compile side by side, and are then timed one at a time on an otherwise idle GPU.
"""

import argparse
import gc
import importlib
import itertools
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers_peer
from joblib import cpu_count
from workloads import LINEAR, MEANS, TrainingLoop, build_pack_loop, build_runs

from trainables.checks import gpu as agreement
from trainables.ops.backend import select_training_backend


class Workload(NamedTuple):
    name: str
    settings: dict[str, Any]
    run_count: int
    precision: str = "fp32"

    def is_timed_by(self, side: str) -> bool:
        """The peers implement the built-in models, and the eager one only fp32."""
        is_built_in = "model" not in self.settings
        return side == "iclsweep" or (is_built_in and (side != "eager" or self.precision == "fp32"))


WORKLOADS = [
    Workload("normal means (4, 4, 4)", MEANS | {"m": 4}, 27),
    Workload("normal means (16, 4, 4)", MEANS | {"m": 16}, 27),
    Workload("normal means (16, 4, 4)", MEANS | {"m": 16}, 256),
    Workload("normal means (64, 4, 4)", MEANS | {"m": 64}, 33),
    Workload("normal means (256, 4, 4)", MEANS | {"m": 256}, 33),
    Workload("linear, d = 20, tiny", LINEAR | {"size": "tiny"}, 8),
    Workload("linear, d = 20, small", LINEAR | {"size": "small"}, 3),
    Workload(
        "normal means (24, 3, 2), n = 50, batch 7",
        MEANS | {"m": 24, "l": 3, "h": 2, "n": 50, "batch_size": 7},
        20,
    ),
    Workload("normal means (256, 4, 4)", MEANS | {"m": 256}, 33, "tf32"),
    Workload("normal means (256, 4, 4)", MEANS | {"m": 256}, 33, "bf16"),
    Workload("linear, d = 20, tiny", LINEAR | {"size": "tiny"}, 8, "bf16"),
    Workload("`llama` (32, 2, 2)", LINEAR | {"model": "llama", "m": 32, "l": 2, "h": 2}, 8),
]
SIDES = "iclsweep", "eager", "torch_peer", "jax_peer"
"""In this order, because the peers change a process's settings and JAX retains its memory."""
_TRIAL_COUNTS = 1, 4, 8, 16
_GPU_BYTES_PER_WORKER = 4 * 2**30
_ROUNDS = 3

_loop: TrainingLoop | None = None  # Of this worker process.

type Workers = list[ProcessPoolExecutor]


def _release_loop() -> None:
    global _loop
    _loop = None
    gc.collect()
    torch.cuda.empty_cache()


def _prepare_loop(side: str, workload: Workload, device: str) -> None:
    global _loop
    _release_loop()
    runs = build_runs(workload.settings | {"precision": workload.precision}, workload.run_count)
    if side == "iclsweep":
        _loop = build_pack_loop(runs, device)
    elif side == "eager":
        _loop = TrainingLoop(transformers_peer.build_eager_step(runs[0], device))
    else:
        _loop = importlib.import_module(side).build_loop(runs, device)
    # A pack compiles in its first chunk, and is captured in its second.
    _loop.measure_step_seconds(0, warm_up_calls=max(2, 10 // _loop.step_count))


def _measure_loop(seconds: float, start_time: float = 0.0) -> float:
    """Return steps per second. Workers that share the GPU get the same `start_time`."""
    time.sleep(max(0.0, start_time - time.time()))
    return 1 / _loop.measure_step_seconds(seconds)


def check_agreement(workers: Workers, device: str, pattern: str) -> bool:
    backend_name = select_training_backend(device).name
    all_cases = agreement.MODULE_CASES | agreement.CASES
    cases = {name: case for name, case in all_cases.items() if pattern in name}
    futures = [
        worker.submit(agreement.check_case, case, device, backend_name)
        for worker, case in zip(itertools.cycle(workers), cases.values())
    ]
    has_passed = True
    for name, future in zip(cases, futures, strict=True):
        error = future.exception()
        verdicts = [agreement.Verdict(repr(error), 1)] if error else future.result()
        print(name, *verdicts, sep="\n  ", flush=True)
        has_passed &= all(verdict.has_passed for verdict in verdicts)
    return has_passed


def measure_packed_side(
    workers: Workers, side: str, workloads: list[Workload], device: str, seconds: float
) -> list[float | None]:
    """Return model-steps per second for each workload, or None where the side failed."""
    rates: list[float | None] = []
    for wave in itertools.batched(workloads, len(workers)):
        pairs = list(zip(workers, wave, strict=False))
        futures = [worker.submit(_prepare_loop, side, each, device) for worker, each in pairs]
        errors = [future.exception() for future in futures]
        for (worker, workload), error in zip(pairs, errors, strict=True):
            if error:
                print(f"{side} failed on {workload.name}: {error!r:.300}", flush=True)
                rates.append(None)
                continue
            rounds = [worker.submit(_measure_loop, seconds / _ROUNDS) for _ in range(_ROUNDS)]
            rates.append(workload.run_count * statistics.median(r.result() for r in rounds))
    return rates


def measure_eager_loops(
    workers: Workers, workload: Workload, device: str, seconds: float
) -> tuple[float, int]:
    """Return the best total rate of transformers loops that share the device, and their count."""
    single = workload._replace(run_count=1)
    for future in [worker.submit(_prepare_loop, "eager", single, device) for worker in workers]:
        future.result()
    results = []
    for count in (count for count in _TRIAL_COUNTS if count <= len(workers)):
        start_time = time.time() + 0.05
        futures = [worker.submit(_measure_loop, seconds, start_time) for worker in workers[:count]]
        results.append((sum(future.result() for future in futures), count))
    return max(results)


def format_table(workloads: list[Workload], results: dict[str, list[Any]]) -> str:
    rows = [
        "workload (m, l, h) | runs | precision | ms a step | iclsweep | JAX | `torch.compile` | "
        "speedup on the better | eager (trials) | speedup on eager",
        " | ".join(10 * ["---"]),
    ]
    sides = (results.get(side, [None] * len(workloads)) for side in SIDES)
    for workload, ours, eager, compiled, jax in zip(workloads, *sides, strict=True):
        best_peer = max(jax or 0, compiled or 0)
        values = [
            *(workload.name, str(workload.run_count), workload.precision),
            ours and f"{1000 * workload.run_count / ours:.3g}",
            *(rate and f"{rate:,.0f}" for rate in (ours, jax, compiled)),
            ours and best_peer and f"**{ours / best_peer:.2g}x**",
            eager and f"{eager[0]:,.0f} ({eager[1]})",
            ours and eager and f"**{ours / eager[0]:.3g}x**",
        ]
        rows.append(" | ".join(value or "" for value in values))
    return "\n".join(f"| {row} |" for row in rows)


def describe_host(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU (a rehearsal)"
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = (f"{p} {installed[p]}" for p in ("torch", "triton", "jax") if p in installed)
    return f"Model-steps a second on {name}, with {', '.join(versions)}."


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", default="", help="text in the names of the cases to run")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES)
    parser.add_argument("--seconds", type=float, default=0.75, help="for each timing")
    parser.add_argument("--runs", type=int, help="replaces each workload's number of runs")
    parser.add_argument("--workers", type=int, default=min(16, cpu_count()))
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.md"))
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    device, worker_count = options.device, options.workers
    if device == "cuda":
        if not torch.cuda.is_available():
            print(f"torch {torch.__version__} sees no CUDA device.", file=sys.stderr)
            return 2
        memory = torch.cuda.get_device_properties(0).total_memory
        worker_count = max(1, min(worker_count, memory // _GPU_BYTES_PER_WORKER))
    workloads = [
        workload._replace(run_count=options.runs or workload.run_count)
        for workload in WORKLOADS
        if options.only in workload.name
    ]
    os.environ.update(
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    results: dict[str, list[Any]] = {}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for _ in range(worker_count)
        ]
        has_passed = check_agreement(workers, device, options.only)
        for side in (side for side in SIDES if side in options.sides):
            print(f"{time.monotonic() - start:4.0f} s: timing {side}", flush=True)
            timed = [workload for workload in workloads if workload.is_timed_by(side)]
            if side == "eager":
                rates = [measure_eager_loops(workers, w, device, options.seconds) for w in timed]
            else:
                rates = measure_packed_side(workers, side, timed, device, options.seconds)
            remaining = iter(rates)
            results[side] = [next(remaining) if w.is_timed_by(side) else None for w in workloads]
            for future in [worker.submit(_release_loop) for worker in workers]:
                future.result()
            report = f"{describe_host(device)}\n\n{format_table(workloads, results)}\n"
            options.output.write_text(report)
    if results:
        print(f"\n{report}\nWritten to {options.output}.")
    has_passed &= None not in results.get("iclsweep", ())
    print(f"{'Passed' if has_passed else 'FAILED'} in {time.monotonic() - start:.0f} s.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
