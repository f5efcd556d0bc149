"""Time each baseline against a reference loop over prompts and lengths, on one core, at d = 20.

Both run on a few prompts at every length, and times are scaled to the paper's 1,280 prompts.
"""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from threadpoolctl import threadpool_limits

from orchestrator.commands.console import print_table
from trainables.estimators.base import Estimator
from trainables.problem import Problem
from trainables.tasks.base import Task

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.reference_baselines import predict_reference

LINEAR, TREE = "linear_regression", "decision_tree"
# Each case is (baseline spec, task, k, prompt count for iclsweep, prompt count for the reference).
CASES = [
    ("least_squares", LINEAR, math.inf, 128, 128),
    ("ridge", LINEAR, math.inf, 128, 32),
    ("averaging", LINEAR, math.inf, 128, 128),
    ("nearest_neighbors", LINEAR, math.inf, 128, 32),
    ("memorization", LINEAR, 10_000, 128, 16),
    ("nearest_weight", LINEAR, 10_000, 128, 16),
    ("lasso", "sparse_regression", math.inf, 64, 64),
    ("tree", TREE, math.inf, 16, 16),
    ("tree_sign", TREE, math.inf, 16, 16),
    ("xgboost", TREE, math.inf, 8, 2),
    ("xgboost_sign", TREE, math.inf, 8, 2),
    ({"name": "relu_net", "steps": 100}, "relu_network", math.inf, 128, 1),
]


def measure_median_seconds(function: Callable[[], object], rounds: int) -> float:
    durations = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return sorted(durations[1:])[rounds // 2]


def measure_case(
    spec: object, task_name: str, k: float, prompt_count: int, reference_count: int, rounds: int
) -> list[object]:
    estimator = Estimator.from_spec(spec)
    noise = 0.5 if estimator.name in ("ridge", "memorization") else 0
    problem = Problem(Task.find(task_name).parse({"noise": noise}), k, 0)
    prompts = problem.test_prompts("prior", range(prompt_count))
    reference_prompts = problem.test_prompts("prior", range(reference_count))
    lengths = list(problem.task.lengths)
    run_batched = partial(estimator.predict, problem, prompts, lengths)
    run_reference = partial(predict_reference, estimator, problem, reference_prompts, lengths)
    seconds = measure_median_seconds(run_batched, rounds) * 1280 / prompt_count
    reference_seconds = measure_median_seconds(run_reference, rounds) * 1280 / reference_count
    return [estimator.label, reference_seconds, seconds, f"{reference_seconds / seconds:,.1f}x"]


def main(only: str = "", rounds: int = 3) -> None:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = [measure_case(*case, rounds) for case in CASES if only in str(case[0])]
    print_table(["baseline", "reference s", "iclsweep s", "speedup"], rows)


if __name__ == "__main__":
    typer.run(main)
