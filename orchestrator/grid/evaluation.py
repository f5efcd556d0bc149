"""Resolves and validates a grid's `evaluate` section against its cells.

In a grid of several tasks, a listed baseline or distribution applies to the cells that support it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from orchestrator.eval_spec import EvalSpec, parse_example_count
from orchestrator.grid.config import EvaluateConfig
from trainables.cell import Cell
from trainables.estimators.base import Estimator
from trainables.metrics.base import Metric
from trainables.problem import split_distribution
from trainables.settings import (
    SettingError,
    call_with_path,
    compute_digest,
    format_choices,
    format_unknown_choice,
)
from trainables.tasks.base import Task

_MAX_EXAMPLES = 2**16


class _EvalKey(NamedTuple):
    """The properties of a cell that determine its `EvalSpec`."""

    task: Task
    k: float
    has_known_training_set: bool
    accepts_longer_prompts: bool

    def extend_task(self, n: int) -> Task:
        """Return a task whose prompts reach `n` examples, or raise `ValueError` with the cause."""
        first, last = self.task.lengths[0], self.task.lengths[-1]
        cause = f"{n} is out of range: {self.task.name} has prompts of {first} to {last} examples"
        try:
            task = self.task.with_max_examples(n)
        except ValueError:
            raise ValueError(cause) from None
        if n > last and not self.accepts_longer_prompts:
            raise ValueError(f"{cause}; for more, set positions to rotary or none")
        if n not in task.lengths or n > max(last, _MAX_EXAMPLES):
            raise ValueError(cause)
        return task

    def select_lengths(self, raw_values: Sequence[int | str]) -> list[int]:
        """Return those of the requested lengths that these cells can be scored at."""
        lengths = []
        for n in {_parse_length(raw_value, self.task) for raw_value in raw_values}:
            with suppress(ValueError):
                self.extend_task(n)
                lengths.append(n)
        return sorted(lengths)

    def supports_estimator(self, estimator: Estimator) -> bool:
        has_pool = math.isfinite(self.k) and self.has_known_training_set
        return estimator.applies_to(self.task) and (has_pool or not estimator.needs_pool)


def resolve_eval_specs(evaluate: EvaluateConfig, cells: Sequence[Cell]) -> list[EvalSpec]:
    cell_keys = [
        _EvalKey(c.task, c.training.k, c.has_known_training_set, c.model.accepts_longer_prompts)
        for c in cells
    ]
    keys = list(dict.fromkeys(cell_keys))
    tasks = [key.task for key in keys]
    for task in {type(task): task for task in tasks}.values():
        call_with_path(("cells", "task"), _validate_task_attributes, task)
    distributions = [
        call_with_path(("evaluate", "distributions", i), parse_distribution, raw_value, tasks)
        for i, raw_value in enumerate(evaluate.distributions)
    ]
    estimators = None
    if evaluate.baselines is not None:
        estimators = [
            call_with_path(("evaluate", "baselines", i), _parse_baseline, spec, keys)
            for i, spec in enumerate(evaluate.baselines)
        ]
    for length in evaluate.n_examples or ():
        if not any(key.select_lengths([length]) for key in keys):
            n = _parse_length(length, tasks[0])
            call_with_path(("evaluate", "n_examples"), keys[0].extend_task, n)
    if evaluate.projections and not any(task.predicts_its_function for task in tasks):
        cause = f"{evaluate.projections} requires a task that estimates means; use 0"
        raise SettingError(("evaluate", "projections"), cause)
    metrics = [
        call_with_path(("evaluate", "metrics", i), _parse_metric, spec, tasks)
        for i, spec in enumerate(evaluate.metrics)
    ]
    eval_specs = {
        key: _build_eval_spec(evaluate, key, distributions, estimators, metrics) for key in keys
    }
    return [eval_specs[key] for key in cell_keys]


def _get_distribution_forms(task: Task) -> set[str]:
    return {"train", "prior", *task.shifts}


def _strip_value(distribution: str) -> str:
    """Return the form under which a task lists `distribution`: `noise=` for `noise=0.5`."""
    return "".join(distribution.partition("=")[:2])


def parse_distribution(raw_value: str, tasks: Sequence[Task]) -> str:
    text = raw_value.replace(" ", "").lower()
    forms = set().union(*map(_get_distribution_forms, tasks))
    if _strip_value(text) not in forms:
        choices = [form + "VALUE" if form.endswith("=") else form for form in forms]
        raise ValueError(format_unknown_choice("distribution", raw_value, choices))
    try:
        name, value = split_distribution(text)
    except ValueError:
        raise ValueError(f"{raw_value!r} requires a number after '='") from None
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"{raw_value!r} requires a finite, non-negative number")
    return name if value is None else f"{name}={value!r}".removesuffix(".0")


def _parse_baseline(spec: Any, keys: Sequence[_EvalKey]) -> Estimator:
    estimator, tasks = Estimator.from_spec(spec), [key.task for key in keys]
    if any(key.supports_estimator(estimator) for key in keys):
        return estimator
    if any(map(estimator.applies_to, tasks)):
        raise ValueError(f"{estimator.name} requires a pool, but no cell has one; use a finite k")
    applicable = [name for name, e in Estimator.built_in().items() if any(map(e.applies_to, tasks))]
    choices = format_choices(applicable or ["a plug-in estimator"])
    raise ValueError(f"{estimator.name} applies to no task in this grid; use {choices}")


def _parse_metric(spec: Any, tasks: Sequence[Task]) -> Metric:
    metric = Metric.from_spec(spec)
    if not any(map(metric.applies_to, tasks)):
        raise ValueError(f"{metric.name} applies to no task in this grid; remove it")
    return metric


def _parse_length(raw_value: int | str, task: Task) -> int:
    d = getattr(task, "d", None)
    return call_with_path(("evaluate", "n_examples"), parse_example_count, raw_value, d)


def build_baseline_entry(estimator: Estimator) -> dict[str, Any]:
    """Return the estimator's entry in `EvalSpec.baselines`."""
    spec, identity = estimator.spec, compute_digest(estimator.identity())
    return {"spec": spec, "identity": identity, "sees_the_truth": estimator.sees_the_truth}


def _validate_task_attributes(task: Task) -> None:
    """Raise `ValueError` for a class attribute that has the right type and an invalid value."""
    try:
        for spec in task.between:
            Estimator.from_spec(spec)
    except ValueError as error:
        raise ValueError(f"{task.name}.between: {error}") from None
    if task.samples < 1:
        raise ValueError(f"{task.name}.samples must be at least 1, got {task.samples}")
    for key, choices in (("pool_shifts", task.shifts), ("training_only", type(task).model_fields)):
        for name in getattr(task, key):
            if name not in choices:
                cause = format_unknown_choice("name", name, choices)
                raise ValueError(f"{task.name}.{key}: {cause}")


def _list_default_baselines(key: _EvalKey) -> list[Estimator]:
    built_in, between = Estimator.built_in(), map(Estimator.from_spec, key.task.between)
    plug_ins = [estimator for estimator in between if estimator.name not in built_in]
    return plug_ins + [cls() for cls in built_in.values() if cls.is_default_for(key.task, key.k)]


def _build_eval_spec(
    evaluate: EvaluateConfig,
    key: _EvalKey,
    distributions: Sequence[str],
    estimators: list[Estimator] | None,
    metrics: Sequence[Metric],
) -> EvalSpec:
    task = key.task
    baselines = {
        estimator.label: build_baseline_entry(estimator)
        for estimator in (_list_default_baselines(key) if estimators is None else estimators)
        if key.supports_estimator(estimator)
    }
    requested = key.select_lengths(evaluate.n_examples) if evaluate.n_examples else task.lengths
    task = task.with_max_examples(max(requested, default=0))
    forms = _get_distribution_forms(task) - (
        set() if key.has_known_training_set else {"train", *task.pool_shifts}
    )
    lengths = {}
    for distribution in distributions:
        if _strip_value(distribution) in forms:
            shift, value = split_distribution(distribution)
            if not task.normaliser(shift, value) > 0:
                cause = f"risk on {distribution} would be divided by zero; use a larger value"
                raise SettingError(("evaluate", "distributions"), cause)
            defined = task.lengths_under(shift)
            if scored := [n for n in requested if n in defined]:
                lengths[distribution] = scored
            elif defined and evaluate.n_examples:
                cause = f"{distribution} is defined for {defined[0]} to {defined[-1]} examples"
                raise SettingError(("evaluate", "n_examples"), f"{cause}; list one of those too")
    if not lengths:
        cause = f"none of {list(distributions)} can be scored for {task.name}; add one that can"
        raise SettingError(("evaluate", "distributions"), cause)
    samples = evaluate.samples or task.samples
    projections = min(samples, evaluate.projections) if task.predicts_its_function else 0
    return EvalSpec.from_parts(
        samples,
        lengths,
        dict.fromkeys(lengths, baselines),
        projections=projections,
        metrics={metric.label: metric.spec for metric in metrics if metric.applies_to(task)},
        keeps_all_weights=evaluate.keep_weights == "all",
    )
