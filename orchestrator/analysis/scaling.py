"""Fits log k* against the log of each capacity factor."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.analysis.families import compute_contrast, find_shared_settings, group_families
from orchestrator.analysis.inputs import Row
from orchestrator.analysis.methods import METHODS
from orchestrator.analysis.transitions import TransitionEstimate
from trainables.settings import compute_digest

FACTORS = ("m", "l", "h", "epochs")

Members = Sequence[tuple[float, TransitionEstimate]]


def build_scaling_rows(estimates: Sequence[TransitionEstimate]) -> Iterator[Row]:
    """Yield local slopes, then a power law, for each family of curves that differ in one factor."""
    for factor, method in itertools.product(FACTORS, METHODS):
        matching = (e for e in estimates if e.method == method and e.curve.identity.get(factor))
        for family_key, family in group_families(matching, lambda e: e.curve, factor).items():
            if len(members := _select_comparable(family)) < 2:
                continue
            statuses = {value: e.transition.overall.status for value, e in members}
            uncensored = [(value, e) for value, e in members if statuses[value] == "ok"]
            censored = (f"{factor} = {v}: {s}" for v, s in statuses.items() if s != "ok")
            shared = find_shared_settings(estimate.curve.config for _, estimate in members)
            metadata = {
                "family_id": compute_digest([factor, family_key]),
                "config": json.dumps(shared),
                "factor": factor,
                "method": method,
                "primary": members[0][1].is_primary,
                "censored": ", ".join(censored),
            }
            for neighbours in itertools.pairwise(uncensored):
                yield shared | metadata | {"fit": "local"} | _fit_power_law(neighbours)
            yield shared | metadata | {"fit": "power_law"} | _fit_power_law(uncensored)


def _select_comparable(members: Members) -> Members:
    """Drop the curves of earlier sweeps that would degrade a fit of the latest sweep's curves.

    Those have other lengths or estimators, or lack one of the seeds that the fit is paired on.
    """
    latest = [estimate for _, estimate in members if estimate.curve.requested_specs]
    if len(latest) in (0, len(members)):
        return members
    seed_sets = ({replicate for replicate, _ in e.curve.requested_specs} for e in latest)
    seeds = set.intersection(*seed_sets) if len(latest) > 1 else set()
    return [
        (value, e)
        for value, e in members
        if e.curve.requested_specs
        or (
            seeds <= e.transition.seeds.keys()
            and (e.lengths, e.curve.between) == (latest[0].lengths, latest[0].curve.between)
        )
    ]


def _fit_power_law(members: Members) -> Row:
    if len(members) < 2:
        return {"curves": len(members)}
    values, transitions = [value for value, _ in members], [e.transition for _, e in members]
    x = np.log(values) - np.log(values).mean()
    fit, seed_count, is_significant = compute_contrast(transitions, (x / (x @ x)).tolist())
    y = np.array([transition.overall.point for transition in transitions])
    row = {"start": values[0], "end": values[-1], "curves": len(y), "seeds": seed_count}
    row |= {"slope": fit.point, "k_at_start": math.exp(y.mean() + fit.point * x[0])}
    if len(y) > 2:
        row["lack_of_fit"] = math.exp(abs(y - y.mean() - fit.point * x).max())
    if math.isnan(fit.low):
        return row
    return row | {"low": fit.low, "high": fit.high, "significant": is_significant}
