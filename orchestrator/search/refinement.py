"""Refines a grid in rounds, adding values of k and seeds near each transition."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.analysis.curves import Curve, find_curves
from orchestrator.analysis.inputs import AnalysisInputs, AnalysisOptions
from orchestrator.analysis.replicates import Replicate
from orchestrator.analysis.transitions import estimate_primary_transitions
from orchestrator.grid.expansion import CellRequest
from orchestrator.grid.transitions import RefineConfig
from orchestrator.search.proposals import is_target_reached, propose_cells
from orchestrator.search.stage import Stage
from orchestrator.store.filesystem import Store

log = logging.getLogger(__name__)


def generate_refinement_stages(
    requests: list[CellRequest], config: RefineConfig, transitions: Mapping[str, Any], store: Store
) -> Iterator[Stage]:
    known, budget = {request.cell.id: request for request in requests}, config.steps or math.inf
    for round_number in range(1, config.max_rounds + 2):
        inputs = _read_inputs(store, known, transitions)
        snapshots = defaultdict(list)
        for request in known.values():
            snapshots[request.cell.run_id].append(request)

        added: dict[str, CellRequest] = {}
        added_steps: dict[str, int] = {}
        is_limit_reached = False
        estimates = list(estimate_primary_transitions(inputs, find_curves(inputs)))
        for estimate in estimates:
            curve = estimate.curve
            cells = propose_cells(estimate.transition, curve.requested_specs, config)
            # The budget buys whole values of k, or whole seeds.
            batches: dict[Any, dict[str, CellRequest]] = defaultdict(dict)
            replicates = {replicate for replicate, _ in curve.cells}
            for replicate, k in cells:
                for request in _generate_requests(replicate, k, curve, known, snapshots):
                    if request.cell.id not in known:
                        batch = batches[k if replicate in replicates else replicate]
                        batch[request.cell.id] = request
            for new in batches.values():
                end_steps = _compute_end_steps(new, added_steps)
                steps = sum(end - added_steps.get(run_id, 0) for run_id, end in end_steps.items())
                if round_number > config.max_rounds or steps > budget:
                    is_limit_reached = True
                else:
                    added |= new
                    added_steps |= end_steps
                    budget -= steps
        if not added:
            goal = "target_ratio" if config.target_ratio else "tolerance"
            prefix = f"Refinement stopped above refine.{goal}={getattr(config, goal):g}"
            if is_limit_reached:
                is_last = round_number > config.max_rounds
                limit = f"rounds={config.max_rounds}" if is_last else f"steps={config.steps}"
                log.warning("%s. Increase refine.%s.", prefix, limit)
            elif config.target_ratio and (
                count := sum(not is_target_reached(e.transition, config) for e in estimates)
            ):
                message = "%s for %d of %d curves: they have no transition, no integer k left to "
                message += "add, or refine.max_seeds=%d seeds."
                log.warning(message, prefix, count, len(estimates), config.max_seeds)
            return
        known |= added
        k_list = ", ".join(f"{k:.0f}" for k in sorted({r.cell.training.k for r in added.values()}))
        yield Stage(f"refinement {round_number} (k = {k_list})", list(added.values()))


def _read_inputs(
    store: Store, known: Mapping[str, CellRequest], transitions: Mapping[str, Any]
) -> AnalysisInputs:
    """Read only the cells that this sweep has requested, so that a restart adds the same ones."""
    stored = AnalysisInputs.read(store)
    return replace(
        stored,
        options=replace(AnalysisOptions(**transitions), target_ratio=None),
        cells=[row for row in stored.cells if row["cell_id"] in known],
        unscored_cells=[row for row in stored.unscored_cells if row["cell_id"] in known],
        requested_specs={cell_id: request.eval_spec for cell_id, request in known.items()},
    )


def _generate_requests(
    replicate: Replicate,
    k: int,
    curve: Curve,
    known: Mapping[str, CellRequest],
    snapshots: Mapping[str, list[CellRequest]],
) -> Iterator[CellRequest]:
    """Yield the replicate's cell at `k`, and its earlier snapshots, which need no extra training.

    The other settings are those of the nearest cell, of the same replicate if it has any.
    """
    key = min(curve.cells, key=lambda key: (key[0] != replicate, abs(math.log(key[1] / k)), key))
    nearest, settings = known[curve.cells[key]].cell, {"k": k}
    if key[0] != replicate:
        seeds = replicate._asdict().items()
        settings |= {name: seed for name, seed in seeds if nearest.config.get(name) is not None}
    for request in snapshots[nearest.run_id]:
        if request.cell.epochs <= nearest.epochs:
            yield CellRequest(request.cell.with_settings(**settings), request.eval_spec)


def _compute_end_steps(
    requests: Mapping[str, CellRequest], previous: Mapping[str, int]
) -> dict[str, int]:
    """Return the last step of each run in `requests`, and at least its step in `previous`."""
    steps: dict[str, int] = {}
    for cell in (request.cell for request in requests.values()):
        steps[cell.run_id] = max(steps.get(cell.run_id, previous.get(cell.run_id, 0)), cell.epochs)
    return steps
