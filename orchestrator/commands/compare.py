"""`iclsweep compare`: the seed-paired ratio of transitions between the values of one setting."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.analysis.curves import Curve, find_curves
from orchestrator.analysis.families import (
    SIGNIFICANCE_LEVEL,
    compute_contrast,
    find_shared_settings,
    get_setting,
    get_sort_key,
    group_families,
)
from orchestrator.analysis.inputs import Row
from orchestrator.analysis.tables import read_current_inputs
from orchestrator.analysis.transitions import TransitionEstimate, estimate_primary_transitions
from orchestrator.commands.console import find_varying_keys, print_truncated_table
from orchestrator.errors import UsageError
from orchestrator.report.formatting import format_setting
from orchestrator.store.filesystem import Store
from trainables.settings import format_choices, to_canonical_json

_RESULT_KEYS = (
    *("first", "second", "ratio", "low", "high", "significant"),
    *("seeds", "comparisons", "axis", "method", "note"),
)


def compare_transitions(store: Store, by: str) -> list[Row]:
    """Return a row for each pair of curves that differ only in neighbouring values of `by`.

    A row has the keys of `_RESULT_KEYS` and the settings that both curves share. `ratio` is the
    second curve's transition over the first's, and None unless both are `ok`. `comparisons` is
    the number of rows with an interval.
    """
    inputs = read_current_inputs(store)
    estimates = list(estimate_primary_transitions(inputs, find_curves(inputs)))
    curves = [estimate.curve for estimate in estimates]
    if not curves:
        raise UsageError(f"{store} has no transitions along {inputs.options.axis} to compare")
    if by not in (choices := _list_varying_settings(curves)):
        remedy = f"Choose from {format_choices(choices)}" if choices else "Add values to the grid"
        axis = inputs.options.axis
        raise UsageError(f"--by: {by!r} does not vary between the curves along {axis}. {remedy}")
    free = []
    if (kind := by.removesuffix("_version")) in ("task", "model"):
        # Each class has its own settings, and an identity has the version within the name.
        configs = [curve.config for curve in curves]
        free = [kind, *sorted(set().union(*configs) - set.intersection(*map(set, configs)))]
    rows = []
    for members in group_families(estimates, lambda e: e.curve, by, free).values():
        groups = [list(g) for _, g in itertools.groupby(members, lambda member: member[0])]
        for neighbours in itertools.pairwise(groups):
            rows += [_build_row(*pair) for pair in itertools.product(*neighbours)]
    if not rows:
        remedy = "list any setting that varies with it in `iclsweep analyze --ignore`"
        raise UsageError(f"--by: no two curves differ in {by!r} alone; {remedy}")
    comparison_count = sum(row["low"] is not None for row in rows)
    rows = [row | {"comparisons": comparison_count} for row in rows]
    columns = "task", "model", "k", "m", "l", "h", "epochs"
    return sorted(rows, key=lambda row: [get_sort_key(get_setting(row, c)) for c in columns])


def _generate_paths(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{path}" for path in _generate_paths(value))


def _list_varying_settings(curves: Sequence[Curve]) -> list[str]:
    paths = {path for curve in curves for path in _generate_paths(curve.config)}
    return [
        path
        for path in sorted(paths)
        if len({to_canonical_json(get_setting(curve.config, path)) for curve in curves}) > 1
    ]


def _build_row(*members: tuple[Any, TransitionEstimate]) -> Row:
    values = ["inf" if value == math.inf else value for value, _ in members]
    first, second = estimates = [estimate for _, estimate in members]
    row: Row = dict.fromkeys(_RESULT_KEYS) | {"first": values[0], "second": values[1], "seeds": 0}
    row |= {"axis": first.curve.axis, "method": first.method}
    statuses = [estimate.transition.overall.status for estimate in estimates]
    notes = [
        f"{format_setting(v)}: {s}" for v, s in zip(values, statuses, strict=True) if s != "ok"
    ]
    if not notes:
        contrast = compute_contrast([first.transition, second.transition], [-1, 1])
        bounds, row["seeds"] = contrast.crossing.to_row(), contrast.seed_count
        row |= {"ratio": bounds["point"], "low": bounds["low"], "high": bounds["high"]}
        if bounds["low"] is None:
            notes.append("an interval needs at least two seeds, with different pools")
        else:
            row["significant"] = contrast.is_significant
            if not contrast.seed_count:
                notes.append("not paired: the curves have different seeds")
    if len({(e.method, e.lengths, e.curve.between) for e in estimates}) > 1:
        notes.append("the curves have different methods, prompt lengths or estimators")
    row["note"] = "; ".join(notes)
    return row | {
        k: v
        for k, v in find_shared_settings([first.curve.config, second.curve.config]).items()
        if k not in row
    }


def print_comparisons(rows: Sequence[Row], by: str) -> None:
    configs = [{k: v for k, v in row.items() if k not in _RESULT_KEYS} for row in rows]
    keys = find_varying_keys(configs, pinned=("task", "m", "l", "h", "epochs"))
    note_columns = ["note"] if any(row["note"] for row in rows) else []
    titles = f"ratio of {rows[0]['axis']}*", "90% interval", "significant", "seeds"
    print_truncated_table(
        [*keys, by, *titles, *note_columns],
        [
            [
                *(format_setting(row.get(key)) for key in keys),
                " -> ".join(format_setting(row[key]) or "none" for key in ("first", "second")),
                "" if row["ratio"] is None else f"{row['ratio']:#.4g}",
                "" if row["low"] is None else f"{row['low']:#.4g} to {row['high']:#.4g}",
                {None: "", False: "no", True: "yes"}[row["significant"]],
                *(row[column] for column in ("seeds", *note_columns)),
            ]
            for row in rows
        ],
    )
    count, chance = rows[0]["comparisons"], f"{SIGNIFICANCE_LEVEL:.0%}"
    print(
        f"Comparisons: {count}. Without an effect, each is significant in up to {chance} of sweeps."
    )
