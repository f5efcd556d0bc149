"""Prints the CPU time of a training step with each option, over that of the nearest step without.

Both packs have the size that the planner would give the second, and at least 3 runs. They are
timed alternately on one thread, in process CPU time. The ratio is the median over the rounds.
"""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import typer
from workloads import LINEAR, MEANS, build_runs, choose_pack_size

from orchestrator.commands.console import print_table
from trainables.cell import Cell
from trainables.ops.parameters import round_up
from trainables.optimizers.base import Optimizer, Update
from trainables.training.pack import Pack

type Settings = dict[str, Any]

MAX_RATIO = 1.25
MAX_DROPOUT_RATIO = 1.5
WARM_UP_STEPS = 10
"""They include the capture of the step."""


class Lion(Optimizer):
    state_keys = ("momentum",)

    def update_weights(self, update: Update) -> None:
        momentum = update.state["momentum"]
        direction = momentum.lerp(update.gradients, 0.1).sign_()
        update.weights.sub_(update.lr * direction.addcmul_(update.weights, update.weight_decay))
        momentum.lerp_(update.gradients, 0.01)


OPTIONS: dict[str, Settings] = {
    "adamw": {"optimizer": {"name": "adamw", "decay": "matrices"}, "weight_decay": 0.1},
    "sgd": {"optimizer": {"name": "sgd", "momentum": 0.9}},
    "plug-in optimizer": {"optimizer": f"{__name__}:Lion"},
    "mixed optimizers": {"optimizer": ["adam", "adamw", "sgd"]},
    "max_grad_norm": {"max_grad_norm": 1},
    "cosine, warmup": {"lr_schedule": "cosine", "warmup_steps": 100, "schedule_steps": 10**6},
    "inverse_sqrt": {"lr_schedule": "inverse_sqrt"},
    "separate seeds": {"pool_seed": 1, "init_seed": 2, "data_seed": 3},
    "mlp_ratio: 0": {"mlp_ratio": 0},
    "mlp_ratio: 0.7": {"mlp_ratio": 0.7},
    "norm_bias_init": {"norm_bias_init": 0.1},
    "positions: none": {"positions": "none"},
    "positions: rotary": {"positions": "rotary"},
    "linear_attention": {"model": "linear_attention"},
}
"""A list gives the values of successive runs."""
SMALL = {"m": 32, "l": 2, "h": 2}
REGRESSION = LINEAR | SMALL | {"d": 8, "points": 16, "batch_size": 16}
BASES = {
    "normal means (8, 2, 2)": MEANS | {"m": 8, "l": 2, "h": 2},
    "linear (32, 2, 2)": REGRESSION,
    "linear (128, 2, 2)": REGRESSION | {"m": 128},
}


def match_tokens(settings: Settings) -> Settings:
    """Return linear regression with the model and at most the tokens of `settings`."""
    cell = Cell.from_config(settings)
    sizes = {"d": cell.task.layout.inputs, "points": cell.task.layout.length // 2}
    return LINEAR | sizes | {key: cell.config[key] for key in ("m", "l", "h", "batch_size")}


def list_comparisons() -> Iterator[tuple[str, str, Settings, Settings]]:
    """Yield the option's title, the nearest step's title, and the settings of both."""
    for base_title, base in BASES.items():
        yield from ((title, base_title, base | option, base) for title, option in OPTIONS.items())
    for base_title, base in (BASES | {"normal means (16, 4, 4)": MEANS}).items():
        yield "dropout", base_title, base | {"dropout": 0.1}, base
    query_only = REGRESSION | {"prompt_format": "query_only"}
    bursty = SMALL | {"task": "bursty_classification", "batch_size": 32}
    tasks = {
        "separate_channels": REGRESSION | {"prompt_format": "separate_channels"},
        "query_only": query_only,
        "uniform inputs": REGRESSION | {"input_distribution": "uniform", "input_scale": 0.5},
        "mlp, query_only": query_only | {"model": "mlp", "m": 128},
        "linear_attention, query_only": query_only | {"model": "linear_attention"},
        "markov_chains": SMALL | {"task": "markov_chains", "length": 128, "batch_size": 16},
        "bursty_classification": bursty,
        "zipf_exponent": bursty | {"zipf_exponent": 1},
    }
    for title, settings in tasks.items():
        yield title, "linear, same tokens and size", settings, match_tokens(settings)


def build_pack(settings: Settings, run_count: int) -> Pack:
    def select(row: int) -> Settings:
        return {k: v[row % len(v)] if isinstance(v, list) else v for k, v in settings.items()}

    pack = Pack([build_runs(select(row), row + 1)[row] for row in range(run_count)])
    pack.train_steps(round_up(WARM_UP_STEPS, pack.chunk_size))
    return pack


def measure_step_seconds(pack: Pack) -> float:
    start = time.process_time()
    step_count = pack.train_chunk()
    return (time.process_time() - start) / step_count


def main(rounds: int = 5, only: str = "") -> None:
    """Exit with status 1 if a ratio exceeds its limit. `only` selects options by their title."""
    torch.set_num_threads(1)
    rows, nearest, nearest_settings = [], None, None
    for title, base_title, settings, base in list_comparisons():
        if only not in title:
            continue
        if nearest is None or base != nearest_settings:
            run_count = max(3, choose_pack_size(base))
            nearest, nearest_settings = build_pack(base, run_count), base
        packs = build_pack(settings, len(nearest.runs)), nearest
        times = [list(map(measure_step_seconds, packs)) for _ in range(rounds)]
        ratio = statistics.median(first / second for first, second in times)
        milliseconds = 1000 * statistics.median(second for _, second in times)
        rows.append((title, base_title, len(nearest.runs), f"{milliseconds:.1f}", f"{ratio:.2f}"))
    print_table(["option", "nearest step", "runs", "its ms", "ratio"], rows)
    limits = {"dropout": MAX_DROPOUT_RATIO}
    raise typer.Exit(any(float(row[-1]) > limits.get(row[0], MAX_RATIO) for row in rows))


if __name__ == "__main__":
    typer.run(main)
