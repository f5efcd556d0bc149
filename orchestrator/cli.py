"""The `iclsweep` command. Each subcommand imports only what it needs, so that it starts fast."""

import gc
import json
import os
import select
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import orchestrator
from orchestrator.commands.log_output import log_to_stderr
from orchestrator.environment import remove_notebook_variables
from orchestrator.errors import SweepError
from orchestrator.store.location import reject_password
from orchestrator.version import __version__

_GC_THRESHOLD = 200_000
"""At Python's default, the garbage collector would repeatedly traverse a large grid's cells."""


class _CommandGroup(TyperGroup):
    """Typer takes any `EOFError` or `BrokenPipeError` for a closed terminal, and hides it."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (EOFError, BrokenPipeError) as error:
            if isinstance(error, BrokenPipeError) and _is_output_closed():
                raise
            raise RuntimeError(f"the command raised {error!r}") from error


def _is_output_closed() -> bool:
    """Return whether the reader of standard output or standard error, such as `head`, has left."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


app = typer.Typer(
    cls=_CommandGroup,
    help="Sweep small transformers for the transition from memorisation to in-context learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

GridName = Annotated[
    str, typer.Argument(metavar="GRID", help="A grid file, or a shipped grid's name.")
]
StoreLocation = Annotated[str, typer.Argument(metavar="STORE", help="A store's directory or URI.")]
Results = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_URI", help="The store.", show_default="results/<grid's name>"),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in epochs=100."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"iclsweep {__version__}")
        raise typer.Exit


@app.callback()
def accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    grid_name: GridName,
    results: Results = None,
    overrides: Overrides = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Train in this process, and let exceptions propagate.")
    ] = False,
) -> None:
    """Train and evaluate a grid's pending cells, print the transitions and write the report."""
    orchestrator.run(grid_name, results, overrides or (), debug=debug)


@app.command()
def plan(
    grid_name: GridName,
    results: Results = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    cpus: Annotated[int | None, typer.Option(min=1, help="Plan for this many cores.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Plan for this many GPUs.")] = None,
) -> None:
    """Validate a grid, and estimate the work, time and disk space of `run` on this machine."""
    with redirect_stdout(sys.stderr):
        estimate = orchestrator.plan(grid_name, results, overrides or (), cpus=cpus, gpus=gpus)
    if as_json:
        print(json.dumps(estimate))
        return
    from orchestrator.commands.plan import format_estimate

    print(f"{estimate.pop('name')} -> {estimate.pop('store')}\n{format_estimate(estimate)}")


@app.command()
def status(
    location: StoreLocation,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Poll until the sweep ends.")] = False,
) -> None:
    """Count the cells of a store's latest sweep: done, pending, diverged and failed."""
    from orchestrator.commands.status import print_sweep_status, watch_sweep
    from orchestrator.store.index import SweepStatus
    from orchestrator.store.integrity import open_results

    store = open_results(location)
    if watch:
        sweep_status = watch_sweep(store, as_json)
    else:
        sweep_status = SweepStatus.read(store)
        if as_json:
            print(json.dumps(sweep_status.counts))
    if not as_json:
        print_sweep_status(sweep_status)
    raise typer.Exit(1 if watch and not sweep_status.is_finished else 0)


@app.command()
def analyze(
    location: StoreLocation,
    axis: Annotated[list[str] | None, typer.Option(help="A numeric setting to vary.")] = None,
    between: Annotated[tuple[str, str] | None, typer.Option(help="Two stored baselines.")] = None,
    distribution: Annotated[str | None, typer.Option(help="Used by every method.")] = None,
    n_examples: Annotated[str | None, typer.Option(help="One prompt length, as in 2d.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="May vary within a curve.")] = None,
    among: Annotated[list[str] | None, typer.Option(help="A further baseline to weigh.")] = None,
) -> None:
    """Recompute the transitions from all of a store's metrics, and print them."""
    from orchestrator.commands.analyze import rewrite_derived_tables
    from orchestrator.commands.console import print_results
    from orchestrator.store.integrity import open_results

    options = {"axis": axis, "between": between, "distribution": distribution, "ignore": ignore}
    options |= {"n_examples": n_examples, "extra_estimators": among}
    rewrite_derived_tables(store := open_results(location), options)
    print_results(store)


@app.command()
def compare(
    location: StoreLocation,
    by: Annotated[str, typer.Option(metavar="KEY", help="The setting whose values to compare.")],
    as_json: AsJson = False,
) -> None:
    """Print the seed-paired ratio of the transitions at neighbouring values of a setting."""
    from orchestrator.commands.compare import compare_transitions, print_comparisons
    from orchestrator.store.integrity import open_results

    rows = compare_transitions(open_results(location), by)
    if as_json:
        print(json.dumps(rows))
    else:
        print_comparisons(rows, by)


@app.command()
def report(location: StoreLocation) -> None:
    """Write report.html and its figures into a store, even if its sweep is unfinished."""
    from orchestrator.report.page import write_report
    from orchestrator.store.integrity import open_results

    print(f"Report: {write_report(open_results(location))}")


@app.command()
def baselines(
    grid_name: GridName,
    results: Results = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a grid's baselines without training a model."""
    from orchestrator.commands.arguments import resolve_arguments

    grid, store, _ = resolve_arguments(grid_name, results, overrides or ())

    from orchestrator.commands.baselines import score_baselines
    from orchestrator.commands.console import print_risks

    with redirect_stdout(sys.stderr):
        rows = score_baselines(grid, store)
    if as_json:
        print(json.dumps(rows))
    else:
        print_risks([row.pop("task_settings") | row for row in rows])


@app.command()
def check(grid_name: GridName, overrides: Overrides = None) -> None:
    """Test a grid's tasks, models and baselines against the plug-in contract."""
    from orchestrator.commands.check import check_grid
    from orchestrator.grid.expansion import read_grid

    failure_count = 0
    for title, cause in check_grid(read_grid(grid_name, overrides or ())):
        print(f"ok    {title}" if cause is None else f"FAIL  {title}: {cause}", flush=True)
        failure_count += cause is not None
    raise typer.Exit(1 if failure_count else 0)


@app.command()
def doctor(
    results: Annotated[
        str | None, typer.Option(metavar="DIR_OR_URI", help="Also test this store.")
    ] = None,
) -> None:
    """Check this machine, the cluster at RAY_ADDRESS and a store, and name each remedy."""
    from orchestrator.commands.doctor import print_diagnosis

    raise typer.Exit(0 if print_diagnosis(results) else 1)


@app.command()
def export(
    location: StoreLocation,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Select the cell, as in k=8 or cell_id=..."),
    ] = None,
) -> None:
    """Write one cell's model to a directory that transformers can load."""
    from orchestrator.commands.export import export_model
    from orchestrator.grid.parsing import parse_assignment
    from orchestrator.store.models import load_trained_model

    model = load_trained_model(location, dict(parse_assignment("--where", w) for w in where or ()))
    export_model(model, directory.expanduser())
    print(f"Exported cell {model.cell.id}. {directory / 'README.md'} shows how to load it.")


@app.command("import")
def import_(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Has config.yaml and *.pt.")],
    results: Results = None,
    overrides: Overrides = None,
) -> None:
    """Import the checkpoints in a run directory of Garg et al.'s code, and evaluate them."""
    from orchestrator.commands.import_garg import import_checkpoints
    from orchestrator.commands.run import run_and_report

    grid, store = import_checkpoints(directory.expanduser(), overrides or (), results)
    run_and_report(grid, store)


def _interrupt_once(number: int, _frame: object) -> None:
    """Ignore repeats, which would abort the clean-up: the kernel sends SIGXCPU every second."""
    signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _handle_stop_signals() -> None:
    """Treat `ray job stop`, a scheduler's warning and a closed terminal as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores SIGHUP.
            signal.signal(number, _interrupt_once)


def main() -> None:
    remove_notebook_variables(os.environ)
    gc.set_threshold(_GC_THRESHOLD)
    _handle_stop_signals()
    try:
        for argument in sys.argv[1:]:  # A usage error could repeat any argument.
            reject_password(argument)
        with log_to_stderr():
            app()
    except (SweepError, OSError) as error:
        if "--debug" in sys.argv and not isinstance(error, SweepError):
            raise
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except SystemExit as system_exit:
        sys.exit(1 if system_exit.code == 130 else system_exit.code)
    finally:
        if "triton" not in sys.modules:  # It reports its uncollected objects as leaks.
            gc.freeze()  # Collecting torch's and Ray's objects would add a second to the exit.
