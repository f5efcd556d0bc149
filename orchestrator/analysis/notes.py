"""Writes the `note` of a transition: what a reader needs besides its status."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.analysis.clusters import find_clusters
from orchestrator.analysis.inputs import AnalysisInputs
from orchestrator.analysis.methods import MIN_GAIN_FRACTION
from orchestrator.analysis.replicates import Transition
from orchestrator.analysis.transitions import TransitionEstimate, estimate_curve
from orchestrator.store.schema import MODEL

MIN_DISAGREEMENT = 1.1
"""The ratio between two methods' points below which they are not said to disagree."""
NEAREST_MARGIN = 0.8
"""A third baseline is reported if its distance is below this fraction of both estimators'."""


def format_axis_value(x: float) -> str:
    """Format the axis value whose log is `x`, with at least three significant digits."""
    value = math.exp(x)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def generate_seed_notes(
    transition: Transition, get_label: Callable[[int], object] = int
) -> Iterator[str]:
    statuses = Counter(crossing.status for crossing in transition.seeds.values())
    if transition.overall.status == "ok" and math.isnan(transition.overall.low):
        unit = "seed" if len(transition.seeds) == 1 else "pool"
        yield f"one {unit}: an interval needs at least two"
    if len(statuses) > 1:
        yield "seeds: " + ", ".join(f"{count} {status}" for status, count in statuses.items())
    if failures := Counter(crossing.status for crossing in transition.failed_seeds.values()):
        total = failures.total() + len(transition.seeds) + len(transition.omitted_seeds)
        reasons = ", ".join(f"{count} {status}" for status, count in failures.items())
        fraction = f"{failures.total()} of {total} seeds ({failures.total() / total:.0%})"
        yield f"without the {fraction} that did not learn: {reasons}"
    if clusters := find_clusters(transition):
        texts = (f"{len(x)} near {format_axis_value(sum(x) / len(x))}" for x in clusters)
        yield "two clusters of seeds: " + ", ".join(texts)
    if transition.omitted_seeds:
        seeds = ", ".join(dict.fromkeys(str(get_label(r.seed)) for r in transition.omitted_seeds))
        yield f"seeds without the cells to decide: {seeds}"
    if transition.is_reversed:
        yield "crosses against the expected direction"
    if transition.crossings:
        yield "crosses at " + ", then ".join(map(format_axis_value, transition.crossings))


def format_note(
    inputs: AnalysisInputs,
    estimate: TransitionEstimate,
    others: Sequence[TransitionEstimate],
    get_label: Callable[[int], object] = int,
) -> str:
    """Return the note of `estimate`. `others` has the same curve's estimates by every method."""
    notes = [*generate_seed_notes(estimate.transition, get_label), *generate_cell_notes(estimate)]
    notes += _generate_gain_notes(estimate)
    notes += _generate_longest_prompt_notes(inputs, estimate)
    disagreeing = [
        f"{other.method} ({format_axis_value(other.transition.overall.point)})"
        for other in others
        if other.distribution == estimate.distribution
        and _disagrees(estimate.transition, other.transition)
    ]
    if disagreeing:
        notes.append(f"disagrees with {' and '.join(disagreeing)}")
    return "; ".join([*notes, *_generate_nearest_notes(inputs, estimate)])


def generate_cell_notes(estimate: TransitionEstimate) -> Iterator[str]:
    if counts := estimate.count_omitted_cells():
        reasons = ", ".join(f"{count} {reason}" for reason, count in sorted(counts.items()))
        yield f"cells left out: {reasons}"
    curve, status = estimate.curve, estimate.transition.overall.status
    for value in sorted(curve.skipped_values):
        if status in ("in_between", "below_grid" if value == 0 else "above_grid"):
            remedy = f"add {'smaller positive' if value == 0 else 'larger finite'} values"
            yield f"{curve.axis} = {value:g} is skipped, because the axis is logarithmic: {remedy}"


def _generate_gain_notes(estimate: TransitionEstimate) -> Iterator[str]:
    fraction, label = estimate.best_gain_fraction, estimate.curve.generalising
    if fraction is None:
        return
    if fraction < MIN_GAIN_FRACTION:
        yield f"no model has half of {label}'s gain from the prompt on fresh functions"
    elif math.isnan(fraction) and estimate.transition.overall.status == "ok":
        yield "the gain on fresh functions is not measured"


def _generate_longest_prompt_notes(
    inputs: AnalysisInputs, estimate: TransitionEstimate
) -> Iterator[str]:
    """Short prompts dilute a model's excess risk, so check an `ok` at the longest prompt alone."""
    is_ok = estimate.transition.overall.status == "ok"
    if not (is_ok and estimate.is_primary and len(estimate.lengths) > 1):
        return
    longest = replace(inputs, options=replace(inputs.options, n_examples=estimate.lengths[-1]))
    for other in estimate_curve(longest, estimate.curve, [estimate.method]):
        if (status := other.transition.overall.status) != "ok":
            yield f"{status} at the longest prompt, n_examples = {estimate.lengths[-1]}"


def _disagrees(first: Transition, second: Transition) -> bool:
    """Return whether the intervals are disjoint. Without them, one shared seed's are compared."""
    if not abs(first.overall.point - second.overall.point) > math.log(MIN_DISAGREEMENT):
        return False
    a, b = (
        next(iter(t.seeds.values())) if math.isnan(t.overall.low) else t.overall
        for t in (first, second)
    )
    return a.low > b.high or b.low > a.high


def _generate_nearest_notes(inputs: AnalysisInputs, estimate: TransitionEstimate) -> Iterator[str]:
    """Yield a note for each further baseline that is clearly the nearest at some axis values."""
    curve, distribution = estimate.curve, estimate.distribution
    spec = curve.requested_specs.get(estimate.keys[0], curve.eval_specs[estimate.keys[0]])
    entries = spec.baselines.get(distribution, {})
    requested = {label for label, entry in entries.items() if not entry["sees_the_truth"]}
    if not (others := {*requested, *inputs.options.extra_estimators} - set(curve.between)):
        return
    labels, ids = [*curve.between, *sorted(others)], [curve.cells[key] for key in estimate.keys]
    values, indices = np.unique([value for _, value in estimate.keys], return_inverse=True)
    blocks = (
        inputs.pairs.average_blocks(distribution, MODEL, label, ids, estimate.lengths)
        for label in labels
    )
    distances = np.array([np.bincount(indices, cell_blocks.mean(-1)) for cell_blocks in blocks])
    distances[:2] *= NEAREST_MARGIN
    nearest = np.nan_to_num(distances, nan=np.inf).argmin(0)
    for index in sorted(set(nearest.tolist()) - {0, 1}):
        matches = ", ".join(f"{value:.12g}" for value in values[nearest == index])
        yield f"nearest to {labels[index]} at {curve.axis} = {matches}"
