"""Finds transitions in a DataFrame from any source, by presenting it as a store's curves."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from orchestrator.analysis.crossing import Crossing
from orchestrator.analysis.curves import CellKey, Curve
from orchestrator.analysis.frame_parsing import (
    flatten_frame,
    parse_blocks,
    parse_labels,
    parse_numbers,
    require_columns,
)
from orchestrator.analysis.inputs import AnalysisInputs, AnalysisOptions, Row
from orchestrator.analysis.methods import (
    METHODS,
    REGIME_THRESHOLD,
    Z_THRESHOLD,
    Position,
    get_expected_direction,
)
from orchestrator.analysis.notes import format_note, generate_cell_notes, generate_seed_notes
from orchestrator.analysis.pairs import Pairs
from orchestrator.analysis.replicates import Replicate, Transition
from orchestrator.analysis.transitions import (
    TransitionEstimate,
    build_series,
    estimate_curve,
    estimate_from_series,
)
from orchestrator.eval_spec import EvalSpec
from orchestrator.store.schema import BLOCK_COUNT, MODEL, TARGET
from trainables.settings import format_unknown_choice

_BETWEEN = _FIRST, _SECOND = "the memorising estimator", "the generalising estimator"
_SCORE_PAIRS = {
    "risk": (MODEL, TARGET),
    "memorising_risk": (_FIRST, TARGET),
    "generalising_risk": (_SECOND, TARGET),
    "memorising_distance": (MODEL, _FIRST),
    "generalising_distance": (MODEL, _SECOND),
    "estimator_distance": (_SECOND, _FIRST),
}
"""For each column, its `first` and `second` in a store's `pairs` table."""
_RESULT_TYPES = {
    **dict.fromkeys(("point", "low", "high"), float),
    **{"seeds": int, "status": str, "width": float, "crossings": object, "note": str},
    "failed_seeds": int,
}
MAX_OVERSHOOT = 0.5
"""A model that is this far outside the positions 0 to 1 is near neither estimator."""

GetLabel = Callable[[int], object]


def find_transitions(
    frame: pd.DataFrame,
    axis: str = "k",
    by: str | Sequence[str] = (),
    method: str = "mixture_weight",
) -> pd.DataFrame:
    """Implement `orchestrator.find_transitions`."""
    frame, by = flatten_frame(frame), [by] if isinstance(by, str) else list(dict.fromkeys(by or ()))
    if method not in METHODS:
        raise ValueError(format_unknown_choice("method", method, METHODS))
    has_scores = "position" not in frame or _SCORE_PAIRS.keys() <= set(frame.columns)
    _validate_columns(frame, axis, by, has_scores)
    rows, seed_labels = _index_rows(frame, axis, by, method, has_scores)
    if has_scores:
        results = _analyse_scores(frame, rows, axis, method, seed_labels.__getitem__)
    else:
        results = _analyse_positions(frame, rows, axis, seed_labels.__getitem__)
    by_row = dict(results)
    table = pd.DataFrame(list(by_row.values()), columns=list(_RESULT_TYPES)).astype(_RESULT_TYPES)
    table = table.rename(columns={column: f"transition_{column}" for column in by})
    return pd.concat([frame[by].iloc[list(by_row)].reset_index(drop=True), table], axis=1)


def _validate_columns(frame: pd.DataFrame, axis: str, by: list[str], has_scores: bool) -> None:
    value_columns = list(_SCORE_PAIRS) if has_scores else ["position"]
    if missing := [column for column in value_columns if column not in frame]:
        expected = f"the columns {', '.join(_SCORE_PAIRS)}, or the column 'position'"
        raise ValueError(f"frame needs {expected}; it lacks {', '.join(missing)}")
    if axis in ("seed", *value_columns):
        raise ValueError(f"axis must be the column of a setting, got {axis!r}")
    require_columns(frame, [axis, "seed", *by])
    for column in {axis, "seed", *value_columns}.intersection(by):
        raise ValueError(f"by cannot contain {column!r}, which varies within a curve")


def _index_rows(
    frame: pd.DataFrame, axis: str, by: list[str], method: str, has_scores: bool
) -> tuple[pd.DataFrame, pd.Index]:
    """Return each row's curve, seeds, axis value, distribution and length, and the seed labels."""
    seed_codes, seed_labels = pd.factorize(parse_labels(frame["seed"]), sort=True)
    pools = frame.get("pool_seed", frame["seed"]).fillna(frame["seed"])
    rows = pd.DataFrame(
        {
            "curve": frame.groupby(by, dropna=False, observed=True).ngroup() if by else 0,
            "seed": seed_codes,
            "pool_seed": pd.factorize(parse_labels(pools), sort=True)[0],
            "value": parse_numbers(frame[axis], minimum=0, allows_inf=True),
            "distribution": METHODS[method].distribution,
            "n_examples": 1,
        }
    )
    key = [*by, "seed", *frame.columns.intersection(["pool_seed"]), axis]
    if has_scores and "distribution" in frame and "distribution" not in key:
        rows["distribution"] = parse_labels(frame["distribution"]).astype(str)
        key.append("distribution")
    if has_scores and "n_examples" in frame and "n_examples" not in key:
        rows["n_examples"] = parse_numbers(frame["n_examples"], minimum=0).astype(int)
        key.append("n_examples")
    for row in frame.loc[rows.duplicated(), list(dict.fromkeys(key))].head(1).to_dict("records"):
        settings = ", ".join(f"{column}={value!r}" for column, value in row.items())
        raise ValueError(f"several rows have {settings}; add the column that differs to `by`")
    return rows, seed_labels


def _generate_curves(
    rows: pd.DataFrame, axis: str, method: str
) -> Iterator[tuple[int, Curve, dict[CellKey, list[int]]]]:
    """Yield each curve's first row, the curve without cells, and the rows of each of its cells."""
    cells: dict[int, dict[CellKey, list[int]]] = defaultdict(lambda: defaultdict(list))
    columns = (rows[name].tolist() for name in ("curve", "seed", "pool_seed", "value"))
    for index, (group, seed, pool, value) in enumerate(zip(*columns, strict=True)):
        cells[group][Replicate(seed, pool, seed, seed), value].append(index)
    for _, by_key in sorted(cells.items()):
        curve = Curve(axis, {}, {}, "", method, _BETWEEN, _SECOND)
        curve.skipped_values = {value for _, value in by_key if value in (0, math.inf)}
        if keys := sorted(key for key in by_key if key[1] not in curve.skipped_values):
            curve.unscored = dict.fromkeys(_generate_gaps(keys), "missing")
            yield by_key[keys[0]][0], curve, {key: by_key[key] for key in keys}


def _generate_gaps(keys: Sequence[CellKey]) -> Iterator[CellKey]:
    """Yield the absent cells inside a replicate's range, at values that half of the others have."""
    values: dict[Replicate, set[float]] = defaultdict(set)
    for replicate, value in keys:
        values[replicate].add(value)
    counts = Counter(value for _, value in keys)
    common = sorted(value for value, count in counts.items() if 2 * count >= len(values) - 1)
    for replicate, own in values.items():
        start, end = min(own), max(own)
        yield from ((replicate, v) for v in common if start < v < end and v not in own)


def _analyse_scores(
    frame: pd.DataFrame, rows: pd.DataFrame, axis: str, method: str, get_label: GetLabel
) -> Iterator[tuple[int, Row]]:
    blocks = np.stack([parse_blocks(frame[column]) for column in _SCORE_PAIRS])
    is_finite = np.isfinite(blocks).all(-1)
    is_scored = is_finite.all(0)
    cell_ids = rows.groupby(["curve", "seed", "pool_seed", "value"]).ngroup().astype(str)
    pairs = _build_pairs(rows.assign(cell_id=cell_ids)[is_scored], blocks[:, is_scored])
    inputs = AnalysisInputs(AnalysisOptions(axis), [], [], {}, pairs, {})
    distribution = METHODS[method].distribution
    if len(rows) and distribution not in set(rows["distribution"]):
        raise ValueError(f"method {method!r} needs rows whose distribution is {distribution!r}")
    scopes = list(zip(rows["distribution"], rows["n_examples"].tolist(), strict=True))
    for first_row, curve, cells in _generate_curves(rows, axis, method):
        for key, indices in cells.items():
            if scored := [scopes[index] for index in indices if is_scored[index]]:
                curve.cells[key], curve.eval_specs[key] = cell_ids[indices[0]], _build_spec(scored)
            else:
                curve.unscored[key] = "missing" if is_finite[0, indices].any() else "diverged"
        for spec, _ in Counter(curve.eval_specs.values()).most_common(1):
            curve.requested_specs = dict.fromkeys([*curve.cells, *curve.unscored], spec)
        by_method = list(estimate_curve(inputs, curve)) if curve.cells else []
        if estimate := next((e for e in by_method if e.is_primary), None):
            note = format_note(inputs, estimate, by_method, get_label)
            yield first_row, estimate.transition.to_row() | {"note": note}
        else:
            status = "diverged" if "diverged" in curve.unscored.values() else "unfinished"
            yield first_row, Transition(Crossing(status), {}).to_row() | {"note": ""}


def _build_pairs(rows: pd.DataFrame, blocks: np.ndarray) -> Pairs:
    """`blocks` is (`_SCORE_PAIRS`, rows, blocks)."""
    types = {"cell_id": pa.string(), "distribution": pa.string(), "n_examples": pa.int64()}
    columns = {name: pa.array(rows[name].tolist(), type) for name, type in types.items()}
    tables = []
    for pair, values in zip(_SCORE_PAIRS.values(), blocks, strict=True):
        first, second = (pa.repeat(label, len(rows)) for label in pair)
        lists = pa.FixedSizeListArray.from_arrays(values.ravel(), BLOCK_COUNT)
        tables.append(pa.table(columns | {"first": first, "second": second, "blocks": lists}))
    return Pairs(pa.concat_tables(tables))


def _build_spec(scopes: Sequence[tuple[str, int]]) -> EvalSpec:
    """Return the spec of a cell with scores at these distributions and lengths."""
    lengths = defaultdict(list)
    for distribution, length in sorted(scopes):
        lengths[distribution].append(length)
    baselines = dict.fromkeys(_BETWEEN, {"sees_the_truth": False})  # noqa: RUF024
    return EvalSpec.from_parts(0, lengths, dict.fromkeys(lengths, baselines))


def _analyse_positions(
    frame: pd.DataFrame, rows: pd.DataFrame, axis: str, get_label: GetLabel
) -> Iterator[tuple[int, Row]]:
    positions, errors = parse_numbers(frame["position"], allows_nan=True), np.zeros(len(frame))
    if "position_error" in frame:
        errors = np.nan_to_num(parse_numbers(frame["position_error"], minimum=0, allows_nan=True))
    for first_row, curve, cells in _generate_curves(rows, axis, ""):
        indices = {key: index for key, (index,) in cells.items() if not np.isnan(positions[index])}
        curve.cells = dict.fromkeys(indices, "")
        curve.unscored |= dict.fromkeys(cells.keys() - indices.keys(), "diverged")
        position = Position(positions[[*indices.values()]], errors[[*indices.values()]])
        overshoots = abs(position.value - 0.5) - 0.5 - Z_THRESHOLD * position.error
        replicates = build_series(indices, position, position, overshoots > MAX_OVERSHOOT)
        transition = estimate_from_series(curve, indices, replicates, get_expected_direction(axis))
        notes = []
        if transition.overall.status == "ok" and _passes_estimator([*indices], position):
            transition = Transition(Crossing("partly_learned"), transition.seeds)
            notes.append(
                "the position passes 1.25, as one from risks can: give risks and distances"
            )
        estimate = TransitionEstimate(curve, "", "", (), [*indices], transition)
        notes += [*generate_seed_notes(transition, get_label), *generate_cell_notes(estimate)]
        yield first_row, transition.to_row() | {"note": "; ".join(notes)}


def _passes_estimator(keys: Sequence[CellKey], position: Position) -> bool:
    """Return whether the seeds' median is significantly beyond the generalising estimator.

    An excess risk over a shrinking gap moves a position by risk through 1/2 and past 1.
    """
    lower_bounds = pd.Series(position.value - Z_THRESHOLD * position.error)
    return bool(
        lower_bounds.groupby([value for _, value in keys]).median().max() > 1 + REGIME_THRESHOLD
    )
