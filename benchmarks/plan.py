"""Compares the estimate of `iclsweep plan` with the time of `iclsweep run`, on an idle machine.

Each grid is planned with an empty calibration cache, as on a machine's first use.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from processes import ICLSWEEP, time_process, write_grid

from orchestrator.commands.console import print_table

GRIDS = {
    "narrow": {
        "cells": {"task": "normal_means", "k": [1, 3, 9, 27, 81], "m": [6, 20], "l": 3, "h": 2}
        | {"n": 48, "epochs": [1500, 4500], "seed": [0, 1]}
    },
    "wide": {
        "cells": {"task": "linear_regression", "d": 6, "points": 15, "k": [4, 64, "inf"], "m": 80}
        | {"l": 2, "h": 4, "batch_size": 24, "dropout": 0.1, "epochs": 1500}
    },
    "baselines": {
        "cells": {"task": "decision_tree", "d": 7, "points": 25, "m": 16, "l": 2, "h": 2}
        | {"epochs": 500},
        "evaluate": {"samples": 192, "n_examples": [6, 12, 18, 24], "distributions": ["prior"]}
        | {"baselines": ["xgboost", "tree", "lasso", "relu_net"]},
    },
    "cells": {
        "cells": {"task": "markov_chains", "states": 4, "length": 40, "k": [2, 8, 32, 128]}
        | {"m": 12, "l": 2, "h": 1, "batch_size": 8, "epochs": [20, 40, 80], "seed": [*range(50)]}
    },
    "backbone": {
        "cells": {"task": "linear_regression", "d": 4, "points": 10, "k": [2, 8, 32, 128]}
        | {"model": "llama", "m": 24, "l": 2, "h": 2, "batch_size": 16, "epochs": 2000}
    },
}


def compare_estimate(name: str) -> list[object]:
    grid = write_grid(name, **GRIDS[name])
    variables = os.environ | {"XDG_CACHE_HOME": str(Path(f"cache-{name}").resolve())}
    first, second = (
        time_process(ICLSWEEP, "plan", grid, "--json", variables=variables) for _ in range(2)
    )
    estimate = json.loads(first.stdout)["seconds"]
    seconds = time_process(ICLSWEEP, "run", grid, variables=variables).seconds
    return [
        name,
        estimate,
        seconds,
        f"{estimate / seconds - 1:+.0%}",
        first.seconds,
        second.seconds,
    ]


def main(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """NAMES selects some of the grids: narrow, wide, baselines, cells and backbone."""
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        rows = [compare_estimate(name) for name in names or GRIDS]
    print_table(["grid", "estimate", "run", "error", "first plan", "second plan"], rows)


if __name__ == "__main__":
    typer.run(main)
