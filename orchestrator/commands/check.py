"""`iclsweep check`: runs the contract checks on each task, model and baseline of a grid."""

import logging
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from orchestrator.analysis.methods import METHODS
from orchestrator.errors import UsageError
from orchestrator.evaluation.baselines import list_baselines
from orchestrator.grid.expansion import Grid
from trainables.checks import contract
from trainables.checks.collisions import describe_collisions
from trainables.component import Component
from trainables.problem import Problem
from trainables.settings import format_unknown_choice
from trainables.tasks.base import Task

log = logging.getLogger(__name__)


def _list_checks(grid: Grid) -> dict[str, tuple[Component, Callable[[], None]]]:
    unique = {
        (r.cell.task.name, r.cell.model.name, r.cell.optimizer, r.eval_spec): r
        for r in grid.requests[::-1]
    }
    checks: dict[str, tuple[Component, Callable[[], None]]] = {}
    for request in reversed(unique.values()):
        cell, distributions = request.cell, list(request.eval_spec.lengths)
        estimators = [baseline.estimator for baseline in list_baselines([request])]
        estimators += [e for e, _ in grid.search.baselines if e.applies_to(cell.task)]
        for title, subject, check in contract.list_checks(cell, distributions, estimators):
            checks.setdefault(title, (subject, check))
    # Padding may occur with only some of a task's settings.
    cases: dict[str, dict[tuple[Task, str], None]] = defaultdict(dict)
    for task, spec in dict.fromkeys((r.cell.task, r.eval_spec) for r in grid.requests):
        cases[task.name] |= dict.fromkeys((task, name) for name in ("train", *spec.lengths))
    for name, pairs in cases.items():
        task = next(iter(pairs))[0]
        checks[f"{name}: labels"] = task, partial(_check_labels, list(pairs))
        checks[f"{name}: method"] = task, partial(_check_method, task)
    return checks


def _check_method(task: Task) -> None:
    if task.method not in METHODS:
        raise contract.UnsoundPlugIn(format_unknown_choice("method", task.method, METHODS))


def _check_labels(cases: list[tuple[Task, str]]) -> None:
    for task, distribution in cases:
        contract.check_labels(Problem(task, math.inf, 0), distribution)


def report_collisions(grid: Grid) -> None:
    """Warn of each plug-in task whose pools repeat functions, or share them with `prior`."""
    problems: dict[Task, Problem] = {}
    pool_sizes: dict[Task, set[int]] = defaultdict(set)
    for cell in (request.cell for request in grid.requests):
        if math.isfinite(cell.training.k) and cell.task.is_plug_in:
            problems.setdefault(cell.task, cell.problem)
            pool_sizes[cell.task].add(int(cell.training.k))
    for task, problem in problems.items():
        with suppress(Exception):  # A check or the sweep reports an error of the task.
            if lines := list(describe_collisions(problem, pool_sizes[task])):
                settings = task.model_dump(mode="json", exclude_defaults=True)
                log.warning(
                    "%s%s draws the same function repeatedly, so k can overstate the pool's "
                    "diversity, and `prior` is not held out. With seed %d:\n  %s",
                    *(task.name, f" with {settings}" if settings else "", problem.seed),
                    "\n  ".join(lines),
                )


def check_grid(grid: Grid) -> Iterator[tuple[str, str | None]]:
    """Yield each check's title with its error message, or with None if it passed."""
    for title, (_, check) in _list_checks(grid).items():
        cause = None
        try:
            check()
        except contract.ContractViolation as violation:
            cause = str(violation)
        except Exception:
            cause = traceback.format_exc()
        yield title, cause
    report_collisions(grid)


def require_sound_plug_ins(grid: Grid) -> None:
    """Raise `UsageError` if a plug-in would give wrong results without an error."""
    for title, (subject, check) in _list_checks(grid).items():
        try:
            if subject.is_plug_in:
                check()
        except contract.UnsoundPlugIn as violation:
            raise UsageError(f"{title}: {violation}") from None
        except Exception:  # The sweep reports any other fault where it occurs.
            continue
