"""Builds `regimes` and `mixtures`, which describe each cell's model on each distribution."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from orchestrator.analysis.inputs import AnalysisInputs, Row
from orchestrator.analysis.methods import (
    METHODS,
    REGIME_THRESHOLD,
    Method,
    compute_prediction_position,
    exceeds_risk_margin,
    find_unlearned,
)
from orchestrator.analysis.mixtures import fit_mixtures
from orchestrator.analysis.pairs import Pairs
from orchestrator.eval_spec import EvalSpec
from orchestrator.store.analysis_schema import DERIVED_TABLES
from orchestrator.store.schema import MODEL, SETTING_COLUMNS, TARGET
from trainables.settings import VALIDATION


def build_cell_tables(inputs: AnalysisInputs) -> dict[str, pa.Table]:
    groups = defaultdict(list)
    for row in inputs.cells:
        spec = inputs.get_eval_spec(row)
        groups[spec, row["method"], row["memorising"], row["generalising"]].append(row)
    tables = {name: [DERIVED_TABLES[name].empty_table()] for name in ("regimes", "mixtures")}
    for cells in groups.values():
        for name, frame in _generate_frames(inputs, cells):
            schema = DERIVED_TABLES[name]
            table = pa.Table.from_pandas(frame.reindex(columns=schema.names), schema)
            tables[name].append(table.replace_schema_metadata())
    return {name: pa.concat_tables(parts) for name, parts in tables.items()}


def _generate_frames(
    inputs: AnalysisInputs, cells: Sequence[Row]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield table names and rows. `cells` must share their eval spec, method and estimators."""
    cell_ids, configs = [row["cell_id"] for row in cells], [row["config"] for row in cells]
    columns = (*SETTING_COLUMNS, "seed")
    values = ([config[column] for column in columns] for config in map(json.loads, configs))
    settings = pd.DataFrame(values, columns=columns).astype({"k": float})
    eval_spec, method = inputs.get_eval_spec(cells[0]), METHODS[cells[0]["method"]]
    options, between = inputs.options, (cells[0]["memorising"], cells[0]["generalising"])
    for distribution in sorted(eval_spec.lengths.keys() - {VALIDATION}):
        scores = _GroupScores(inputs.pairs, eval_spec, distribution, cell_ids)
        keys = settings.assign(cell_id=cell_ids, config=configs, distribution=distribution)
        regimes = keys.assign(
            **scores.find_nearest_baseline(),
            **scores.fit_mixture(options.between or between),
            regime=scores.classify_regimes(between, method, np.isinf(settings["k"].to_numpy())),
        )
        yield "regimes", regimes
        candidates = dict.fromkeys(
            [*(options.between or between), *options.extra_estimators, "zero"]
        )
        labels = [label for label in candidates if label in scores.baselines]
        if options.extra_estimators and len(labels) > 1:
            weights, explained = fit_mixtures(labels, scores.get_distances)
            for label, weight in zip(labels, weights.T, strict=True):
                yield "mixtures", keys.assign(estimator=label, weight=weight, explained=explained)


class _GroupScores:
    def __init__(self, pairs: Pairs, spec: EvalSpec, distribution: str, ids: list[str]) -> None:
        self.distribution, self.baselines = distribution, spec.baselines[distribution]
        lengths = tuple(spec.lengths[distribution])
        self.get_means = partial(pairs.average_blocks, distribution, cell_ids=ids, lengths=lengths)
        self.compare = partial(
            pairs.build_comparison,
            distribution,
            cell_ids=ids,
            lengths=lengths,
            has_empty_prompt=0 in lengths,
        )
        self.get_no_context_risk = partial(
            pairs.get_no_context_risk, distribution, cell_ids=ids, has_empty_prompt=0 in lengths
        )

    def get_distances(self, first: str, second: str) -> np.ndarray:
        return np.asarray(self.get_means(first, second).mean(-1))

    def find_nearest_baseline(self) -> dict[str, Any]:
        labels = [label for label, entry in self.baselines.items() if not entry["sees_the_truth"]]
        if not labels:
            return {"nearest": None}
        distances = np.array([self.get_distances(MODEL, label) for label in labels])
        distances[np.isnan(distances)] = np.inf
        nearest = np.array(labels)[distances.argmin(0)]
        return {"nearest": nearest, "nearest_distance": distances.min(0)}

    def fit_mixture(self, between: Sequence[str]) -> dict[str, Any]:
        if not set(between) <= self.baselines.keys():
            return {"between": None}
        comparison = self.compare(between)
        position = compute_prediction_position(comparison)
        explained = position.value**2 * comparison.first_to_second.mean(-1)
        return {
            "between": ", ".join(between),
            "w": 1 - position.value,
            "w_error": position.error,
            "residual": (comparison.model_to_first.mean(-1) - explained).clip(min=0),
        }

    def classify_regimes(
        self, between: tuple[str, str], method: Method, has_no_pool: np.ndarray
    ) -> pd.Series:
        if set(between) <= self.baselines.keys():
            comparison = self.compare(between)
            if self.distribution == method.distribution:
                position = method.compute_position(comparison).value
            else:
                position = compute_prediction_position(comparison).value
            cases = {
                "not_learned": find_unlearned(comparison, comparison),
                "memorising": position <= REGIME_THRESHOLD,
                "generalising": position >= 1 - REGIME_THRESHOLD,
                "in_between": np.isfinite(position),
            }
        else:  # At k = inf there is no pool to memorise, so only the second estimator is needed.
            is_classified = has_no_pool & (between[1] in self.baselines)
            risk, reference = (self.get_means(label, TARGET) for label in (MODEL, between[1]))
            is_worse = exceeds_risk_margin(risk, reference, self.get_no_context_risk(between[1]))
            cases = {"not_learned": is_classified & is_worse, "generalising": is_classified}
        regimes = pd.Series(np.select(list(cases.values()), list(cases), ""))
        return regimes.where(regimes != "")
