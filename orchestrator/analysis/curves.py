"""Groups cells into curves: cells that differ only in seeds, axis value and ignored settings."""

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.analysis.inputs import AnalysisInputs, Row, is_validation_only
from orchestrator.analysis.pairs import Lengths
from orchestrator.analysis.replicates import SEED_SETTINGS, Replicate
from orchestrator.eval_spec import EvalSpec, parse_example_count
from trainables.settings import compute_digest, to_canonical_json

CellKey = tuple[Replicate, float]
"""A cell's replicate and axis value."""


@dataclass
class Curve:
    axis: str
    identity: dict[str, Any]
    config: dict[str, Any]
    """The settings that are equal in all of the curve's cells."""
    id: str
    method: str
    between: tuple[str, ...]
    generalising: str
    """The task's generalising estimator, which `between` need not include."""
    cells: dict[CellKey, str] = field(default_factory=dict)
    eval_specs: dict[CellKey, EvalSpec] = field(default_factory=dict)
    requested_specs: dict[CellKey, EvalSpec] = field(default_factory=dict)
    """The latest sweep's cells, scored or not. Empty for a curve of an earlier sweep."""
    unscored: dict[CellKey, str] = field(default_factory=dict)
    """The status of each cell without scores."""
    repeated_count: int = 0
    """The number of cells that ignored settings map to the key of another cell."""
    skipped_values: set[float] = field(default_factory=set)
    """The axis values that are not on a logarithmic axis: 0 and infinity."""

    @property
    def has_pool(self) -> bool:
        return self.config.get("k") != "inf" or self.config.get("prompts", 1) is not None

    @functools.cached_property
    def _distinct_requested_specs(self) -> set[EvalSpec]:
        return set(self.requested_specs.values())

    def requests_distribution(self, distribution: str) -> bool:
        return any(distribution in spec.lengths for spec in self._distinct_requested_specs)

    def list_lengths(self, distribution: str) -> frozenset[int]:
        """Return the latest sweep's prompt lengths, or if it has none, those of the most cells."""
        if specs := [s for s in self._distinct_requested_specs if distribution in s.lengths]:
            return frozenset.intersection(*(_get_lengths(s, distribution, ()) for s in specs))
        scored = (_get_lengths(s, distribution, self.between) for s in self.eval_specs.values())
        counts = Counter(filter(None, scored))
        return max(
            counts,
            key=lambda subset: sum(n for other, n in counts.items() if subset <= other),
            default=frozenset(),
        )

    def select_cells(
        self, distribution: str, n_examples: int | str | None
    ) -> tuple[list[CellKey], Lengths]:
        """Return the sorted keys of the cells that have the required scores, and the lengths.

        The latest sweep decides the minimum of samples.
        """
        if n_examples is None:
            lengths = self.list_lengths(distribution)
        elif isinstance(n_examples, str) and "d" not in self.config:
            return [], ()
        else:
            lengths = frozenset([parse_example_count(n_examples, self.config.get("d"))])
        min_samples = min((spec.samples for spec in self._distinct_requested_specs), default=0)
        keys = sorted(
            key
            for key, spec in self.eval_specs.items()
            if lengths
            and lengths <= _get_lengths(spec, distribution, self.between)
            and spec.samples >= min_samples
        )
        return keys, tuple(sorted(lengths))


@functools.cache
def _get_lengths(spec: EvalSpec, distribution: str, labels: Sequence[str]) -> frozenset[int]:
    """Return the lengths scored on `distribution`, or none unless all of `labels` were scored."""
    has_labels = set(labels) <= spec.baselines.get(distribution, {}).keys()
    return frozenset(spec.lengths.get(distribution, ()) if has_labels else ())


def find_curves(inputs: AnalysisInputs, axis: str | None = None) -> list[Curve]:
    """Return the curves along `axis`, by default the first axis of the options."""
    options, requested_specs = inputs.options, inputs.requested_specs
    axis = axis or options.axis

    def build_identity(row: Row) -> dict[str, Any]:
        identity = json.loads(row["identity"])
        searched = options.searched if row["cell_id"] in requested_specs else ()
        for setting in (*SEED_SETTINGS, axis, *options.ignore, *searched):
            identity.pop(setting, None)
        return dict(identity)

    def get_sort_key(row: Row) -> tuple[bool, str]:
        return row["cell_id"] not in requested_specs, row["cell_id"]

    curves: dict[str, Curve] = {}
    skipped_values: dict[str, set[float]] = defaultdict(set)
    # The latest sweep's cells come first, so they define the curve and win any repeated key.
    for row in sorted(inputs.cells, key=get_sort_key):
        config, spec = json.loads(row["config"]), EvalSpec.parse(row["scoring"])
        if is_validation_only(spec):
            continue
        if not _is_on_log_axis(config, axis):
            if (value := config.get(axis)) in (0, "inf"):
                skipped_values[to_canonical_json(build_identity(row))].add(float(value))
            continue
        key, identity = (Replicate.from_config(config), config[axis]), build_identity(row)
        if (curve := curves.get(text := to_canonical_json(identity))) is None:
            between = tuple(options.between or (row["memorising"], row["generalising"]))
            shared = {k: v for k, v in config.items() if k != axis and k not in SEED_SETTINGS}
            curve_id, method = compute_digest([axis, text]), row["method"]
            curve = Curve(axis, identity, shared, curve_id, method, between, row["generalising"])
            curves[text], curve.skipped_values = curve, skipped_values[text]
        if curve.cells.setdefault(key, row["cell_id"]) != row["cell_id"]:
            curve.repeated_count += 1
            continue
        curve.eval_specs[key] = spec
        if requested := requested_specs.get(row["cell_id"]):
            curve.requested_specs[key] = requested
        for setting in (*options.ignore, *options.searched):
            if curve.config.get(setting) != config.get(setting):
                curve.config.pop(setting, None)
    for row in sorted(inputs.unscored_cells, key=get_sort_key):
        curve, config = (
            curves.get(to_canonical_json(build_identity(row))),
            json.loads(row["config"]),
        )
        if not curve or not _is_on_log_axis(config, axis):
            continue
        key = Replicate.from_config(config), config[axis]
        if requested := requested_specs.get(row["cell_id"]):
            curve.requested_specs[key] = requested
        # An earlier sweep's failures say nothing about the cells that the latest one requested.
        if requested or not curve.requested_specs:
            curve.unscored[key] = row["status"]
    return list(curves.values())


def _is_on_log_axis(config: Mapping[str, Any], axis: str) -> bool:
    return type(config.get(axis)) in (int, float) and 0 < config[axis] < math.inf
