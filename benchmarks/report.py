"""Measure the CPU time and output size of `iclsweep report` on a synthetic or an existing store."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import typer
from analyze import create_fake_store

from orchestrator.analysis.tables import analyze_store
from orchestrator.eval_spec import EvalSpec
from orchestrator.store import layout
from orchestrator.store.filesystem import Store
from orchestrator.store.manifest import SweepManifest, write_manifest
from orchestrator.store.schema import MODEL, PLANNED, TABLES, TARGET
from orchestrator.store.tables import TableWriter, read_table


def add_report_tables(store: Store) -> None:
    """Write a manifest, metrics consistent with `pairs/`, and a loss curve for every cell."""
    cells = read_table(store, "cells").to_pandas()
    cells = cells.join(pd.DataFrame(map(json.loads, cells["config"])))
    cells = cells.assign(steps_trained=cells["epochs"], sweep=1, device="cpu")
    eval_specs = dict(zip(cells["cell_id"], map(EvalSpec.parse, cells["scoring"]), strict=True))
    write_manifest(store, SweepManifest(1, "synthetic"), eval_specs, PLANNED.empty_table())
    pairs = read_table(store, "pairs").drop_columns("blocks").to_pandas()
    risks = pairs[pairs["second"] == TARGET].rename(columns={"first": "estimator", "mean": "risk"})
    to_model = pairs[
        (pairs[["first", "second"]] == MODEL).any(axis=1) & (pairs["second"] != TARGET)
    ]
    estimators = to_model["first"].where(to_model["first"] != MODEL, to_model["second"])
    distances = to_model[["cell_id", "distribution"]].assign(
        estimator=estimators, distance=to_model["mean"]
    )
    metrics = risks.merge(distances, how="left").merge(cells)
    metrics = metrics.assign(estimator_config="{}", samples=512, normaliser=1.0)
    windows = cells.loc[cells.index.repeat(cells["epochs"] // 100)]
    steps = 100 * (1 + windows.groupby("cell_id").cumcount().to_numpy())
    losses = windows.assign(
        run_id=windows["cell_id"].str.partition("-")[0].to_numpy(),
        step=steps,
        loss=np.log1p(windows["k"].to_numpy()) / 12 + 50 / steps,
    )
    for table, rows in {"metrics": metrics, "losses": losses, "cells": cells}.items():
        schema = TABLES[table]
        null_columns = dict.fromkeys(set(schema.names) - set(rows))
        arrow_rows = pa.Table.from_pandas(rows.assign(**null_columns), schema, preserve_index=False)
        TableWriter(store, table).replace(arrow_rows.replace_schema_metadata())


def time_report(directory: Path) -> float:
    """Return the CPU time in seconds of `iclsweep report directory`."""
    command = [Path(sys.executable).with_name("iclsweep"), "report", directory]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def main(
    cell_count: int = 10_000, source_store: Path | None = None, output_directory: Path | None = None
) -> None:
    """Report on a copy of `source_store`, or on `cell_count` synthetic cells."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = output_directory or Path(temporary_directory, "store")
        store = layout.locate_store(directory)
        if source_store:
            excluded = layout.WEIGHTS, layout.STATES, layout.BASELINES, "figures"
            shutil.copytree(source_store, directory, ignore=shutil.ignore_patterns(*excluded))
        else:
            create_fake_store(store, cell_count)
            add_report_tables(store)
            analyze_store(store)
        cold_time, cached_time = time_report(directory), time_report(directory)
        page_mb = (directory / "report.html").stat().st_size / 1e6
        figures_mb = sum(path.stat().st_size for path in (directory / "figures").iterdir()) / 1e6
        print(
            f"report, {len(read_table(store, 'cells')):,} cells: {cold_time:.1f} s, "
            f"{cached_time:.1f} s cached; page {page_mb:.1f} MB, figures {figures_mb:.1f} MB"
        )


if __name__ == "__main__":
    typer.run(main)
