"""iclsweep: from a grid file to Parquet tables and transition points."""

from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.environment import restore_home
from orchestrator.errors import UsageError
from orchestrator.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    import pandas as pd

    from orchestrator.commands.arguments import GridInput, Overrides
    from orchestrator.report.drawing import PaperFigure
    from trainables.trained_model import TrainedModel

__all__ = ["analyze", "figures", "find_transitions", "load", "load_model", "plan", "run"]

restore_home()


def run(
    grid: "GridInput",
    results: "str | Path | None" = None,
    overrides: "Overrides" = (),
    *,
    debug: bool = False,
) -> str:
    """Train and score a grid's pending cells, print the transitions, and write the report.

    Args:
        grid: A grid file, a shipped grid's name, or a mapping with a grid's sections.
        results: The store's directory or URI. The default is `results/<name>`.
        overrides: Settings to replace, as `{"epochs": 100}` or as `["epochs=100"]`.
        debug: Whether to train in this process, without Ray, and let exceptions propagate.

    Returns:
        The store's location, for `load`, `analyze` and `figures`.

    Raises:
        UsageError: The grid or the store is invalid. Nothing was trained.
        SweepError: The sweep is unfinished. Its finished cells are stored.
    """
    from orchestrator.cluster.embedded import EmbeddedRay
    from orchestrator.commands.arguments import resolve_arguments
    from orchestrator.commands.early_start import launch_if_grid_is_new
    from orchestrator.commands.garbage_collection import pause_garbage_collector
    from orchestrator.commands.isolation import isolate_from_caller
    from orchestrator.commands.log_output import log_to_stderr

    with isolate_from_caller(), log_to_stderr(), EmbeddedRay() as embedded:
        on_parsed = None if debug else partial(launch_if_grid_is_new, embedded, results)
        with pause_garbage_collector():
            parsed_grid, store, location = resolve_arguments(grid, results, overrides, on_parsed)
            # Deferred, so that an invalid grid is rejected without the slow import of torch.
            from orchestrator.commands.run import run_and_report

        run_and_report(parsed_grid, store, debug, embedded)
    return location


def plan(
    grid: "GridInput",
    results: "str | Path | None" = None,
    overrides: "Overrides" = (),
    *,
    cpus: int | None = None,
    gpus: int | None = None,
) -> dict[str, Any]:
    """Validate a grid, and estimate the work, time and disk space of `run`.

    It writes nothing but its measurements of this machine, to the user's cache directory.

    Args:
        grid: As for `run`.
        results: As for `run`.
        overrides: As for `run`.
        cpus: The number of cores to plan for. The default is this machine's.
        gpus: The number of GPUs to plan for. The default is this machine's.

    Returns:
        The values that `iclsweep plan --json` prints.

    Raises:
        UsageError: The grid, the store, `cpus` or `gpus` is invalid.
    """
    from orchestrator.commands.garbage_collection import pause_garbage_collector
    from orchestrator.commands.isolation import isolate_from_caller

    for name, count, minimum in (("cpus", cpus, 1), ("gpus", gpus, 0)):
        if count is not None and (type(count) is not int or count < minimum):
            raise UsageError(f"{name} must be an integer of at least {minimum}, got {count!r}")
    with isolate_from_caller(), pause_garbage_collector():
        from orchestrator.commands.arguments import resolve_arguments

        parsed_grid, store, _ = resolve_arguments(grid, results, overrides)

        from orchestrator.commands.plan import estimate_sweep
        from orchestrator.planning.versions import pin_versions
        from orchestrator.store.fingerprints import FingerprintIndex

        estimate = estimate_sweep(
            pin_versions(parsed_grid, FingerprintIndex(store)), store, cpus, gpus
        )
    return {"name": parsed_grid.name, "store": str(store), **estimate}


def analyze(
    store: "str | Path",
    axis: "str | Sequence[str] | None" = None,
    between: "Sequence[str] | None" = None,
    distribution: str | None = None,
    n_examples: int | str | None = None,
    ignore: "str | Sequence[str] | None" = None,
) -> "pd.DataFrame":
    """Recompute a store's derived tables. Each option defaults to the latest grid's.

    Args:
        store: The store's directory or URI.
        axis: The numeric setting to vary, or several.
        between: Scored baselines: the memorising one, the generalising one, and any others.
        distribution: The distribution on which all methods are computed.
        n_examples: One prompt length, such as 10 or `2d`.
        ignore: Settings that may differ along a curve.

    Returns:
        The `transitions` table, as from `load`.

    Raises:
        UsageError: `store` is not a store, or an option matches none of its cells.
        SweepError: The store cannot be written, or a file in it is corrupt.
    """
    from orchestrator.commands.analyze import rewrite_derived_tables
    from orchestrator.store.layout import open_store
    from trainables.settings import convert_containers

    options = {"axis": axis, "between": between, "distribution": distribution, "ignore": ignore}
    options = convert_containers(options | {"n_examples": n_examples})
    rewrite_derived_tables(open_store(store), options)
    return load(store, "transitions")


def find_transitions(
    frame: "pd.DataFrame",
    axis: str = "k",
    by: "str | Sequence[str]" = (),
    method: str = "mixture_weight",
) -> "pd.DataFrame":
    """Estimate the transition of curves from any codebase, by the rules of `analyze`.

    Args:
        frame: One row per curve, seed and axis value, with the columns `axis`, `seed`, `risk`,
            `memorising_risk`, `generalising_risk`, `memorising_distance`, `generalising_distance`
            and `estimator_distance`, and optionally `distribution`, `n_examples` and `pool_seed`.
            `position` (0 is memorising, 1 generalising) can replace the risks and distances.
        axis: The column of positive numbers along which to find the transition.
        by: The columns that distinguish curves.
        method: `risk_midpoint`, `mixture_weight` or `crossover`. Unused with `position`.

    Returns:
        One row per curve: the `by` columns, `point`, `low`, `high`, `seeds`, `status`, `width`,
        `crossings`, `note` and `failed_seeds`. One that is in `by` gets the prefix `transition_`.

    Raises:
        ValueError: A column is missing or has an invalid value, or a row is repeated.
    """
    from orchestrator.analysis import frames

    return frames.find_transitions(frame, axis, by, method)


def load(store: "str | Path", table: str = "metrics", **filters: Any) -> "pd.DataFrame":
    """Read one table of a store into a DataFrame.

    Args:
        store: The store's directory or URI.
        table: The table's name, such as `metrics`, `transitions` or `losses`.
        **filters: A value or a list of values for each column or setting to filter on, as in
            `estimator="model", m=[4, 16]`.

    Returns:
        The rows that match every filter, with an additional column for each setting.

    Raises:
        ValueError: `table` or a filter's name is unknown, or a filter's value does not have its
            column's type.
        UsageError: `store` is not a store, or has a newer format.
        SweepError: The store cannot be read, or a file in it is corrupt.
    """
    from orchestrator.store.integrity import open_results
    from orchestrator.store.query import read_dataframe

    return read_dataframe(open_results(store, table), table, filters)


def figures(store: "str | Path", **filters: Any) -> "dict[str, PaperFigure]":
    """Draw the report's figures without writing to the store.

    Args:
        store: The store's directory or URI.
        **filters: A value or a list of values for each setting, or column of the `cells` table,
            to filter on. Only the cells that match every filter are drawn.

    Returns:
        Matplotlib figures by name, each with a `caption` attribute.

    Raises:
        ValueError: A filter's name is unknown, or its value does not have its column's type.
        UsageError: `store` is not a store, or has a newer format.
        SweepError: The store cannot be read, or a file in it is corrupt.
    """
    from orchestrator.report.data import ReportData
    from orchestrator.report.drawing import draw_chart
    from orchestrator.report.figures import build_all_charts
    from orchestrator.store.integrity import open_results

    charts = build_all_charts(ReportData(open_results(store), filters))
    return {chart.name: draw_chart(chart) for chart in charts}


def load_model(store: "str | Path", cell_id: str | None = None, **settings: Any) -> "TrainedModel":
    """Load the trained model of one finished cell.

    Args:
        store: The store's directory or URI.
        cell_id: The cell's id, as in the `cell_id` column.
        **settings: Settings that match exactly one cell, as in `m=16, k=8`.

    Returns:
        A `torch.nn.Module` on the CPU, with frozen parameters, that maps tokens
        (batch, length, inputs) to outputs (batch, answers, outputs). `model.cell` is its cell.

    Raises:
        UsageError: `store` is not a store or has a newer format; a setting is unknown; no cell
            or several cells match; or the cell's task or model cannot be imported, or has changed
            version since training.
        SweepError: The store cannot be read, or the weights file is missing or corrupt.
    """
    from orchestrator.commands.isolation import isolate_from_caller

    filters = settings if cell_id is None else {"cell_id": cell_id, **settings}
    with isolate_from_caller():
        from orchestrator.store.models import load_trained_model

        return load_trained_model(store, filters)
