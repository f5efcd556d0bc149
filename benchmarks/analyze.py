"""Measures the time and peak memory of the `iclsweep analyze` command on a large synthetic store.

The store has curves of 9 values of k and 3 seeds, with the rows of a `normal_means` cell.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import typer

from orchestrator.grid.expansion import read_grid
from orchestrator.store import layout
from orchestrator.store.filesystem import Store
from orchestrator.store.schema import BLOCK_COUNT, CELLS, PAIRS
from orchestrator.store.tables import TableWriter


def create_fake_store(store: Store, cell_count: int) -> None:
    request, rng = read_grid("quickstart").requests[0], np.random.default_rng(0)
    points = itertools.product(
        range(1, 1000), range(1, 9), (100, 300, 900, 2700), range(3), range(9)
    )
    cells, weights = [], []
    for index, (m, l, epochs, seed, octave) in zip(range(cell_count), points, strict=False):
        overrides = {"m": 2 * m, "l": l, "epochs": epochs, "seed": seed, "k": 2**octave}
        columns = {"config": request.cell.config, "identity": request.cell.identity}
        cells.append(
            {name: json.dumps(settings | overrides) for name, settings in columns.items()}
            | {"cell_id": f"{index:020x}-{epochs}", "scoring": request.eval_spec.text}
            | {"method": "risk_midpoint", "memorising": "memorization", "generalising": "shrinkage"}
        )
        k_star = (m * l * epochs) ** 0.3 * rng.lognormal(0, 0.1)
        weights.append(1 / (1 + (2**octave / k_star) ** 2))
    w, ids, pairs = np.array(weights)[:, None], [cell["cell_id"] for cell in cells], []
    means = {
        ("model", "target"): (1 - w) ** 2 / 2,
        ("memorization", "target"): 0 * w,
        ("shrinkage", "target"): 0 * w + 0.5,
        ("memorization", "model"): (1 - w) ** 2 / 2,
        ("model", "shrinkage"): w**2 / 2,
        ("memorization", "shrinkage"): 0 * w + 0.5,
    }
    cases = itertools.product(("train", "prior"), means.items())
    for distribution, ((first, second), mean) in cases:
        blocks = (mean * rng.normal(1, 0.03, (cell_count, BLOCK_COUNT))).astype(np.float32)
        constants = ([value] * cell_count for value in (distribution, first, second, 1))
        block_lists = pa.FixedSizeListArray.from_arrays(blocks.ravel(), BLOCK_COUNT)
        pairs.append(pa.table([ids, *constants, blocks.mean(1), block_lists], schema=PAIRS))
    layout.create_store(store)
    TableWriter(store, "pairs").replace(pa.concat_tables(pairs))
    TableWriter(store, "cells").replace(pa.Table.from_pylist(cells, schema=CELLS))


def main(cells: int = 100_000, create_only: Path | None = None) -> None:
    if create_only:
        create_fake_store(layout.locate_store(create_only), cells)
        return
    with tempfile.TemporaryDirectory() as directory:
        # Create the store in a subprocess, because a child inherits its parent's peak memory.
        arguments = f"--cells={cells}", f"--create-only={directory}"
        subprocess.run([sys.executable, __file__, *arguments], check=True)
        command = [Path(sys.executable).with_name("iclsweep"), "analyze", directory]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        seconds = time.perf_counter() - start
    print(f"analyze, {cells:,} cells: {seconds:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    typer.run(main)
