"""k* against each measure of capacity, with the power laws of `scaling/`."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from orchestrator.analysis.inputs import Row
from orchestrator.analysis.scaling import FACTORS
from orchestrator.report.chart import Chart, Panel, Scale, join_sentences
from orchestrator.report.data import CellGroup, ReportData
from orchestrator.report.facets import (
    Facet,
    assign_titles,
    describe_facets,
    find_facets,
    format_footnote,
    sample_evenly,
    select_facets,
)
from orchestrator.report.figures.transition_marks import (
    describe_missing_intervals,
    is_plottable,
    plot_transitions,
)
from orchestrator.report.formatting import find_varying_keys
from orchestrator.report.lines import get_model_style

_MAX_FACETS = 4


def build_scaling_charts(data: ReportData) -> Iterator[Chart]:
    curves = data.list_transition_curves("k")
    covering_facets = select_facets(curves, data.labels, len(curves)).facets
    extras = [(f, c) for f in covering_facets for c in f.extra_series]
    all_facets, facets_by_factor = [], {}
    for factor in FACTORS:
        candidates = find_facets(factor, [c for c in curves if c.settings.get(factor)], data.labels)
        facets = [facet for facet in candidates if any(map(_is_plottable, facet.members))]
        if facets := sample_evenly(facets, _MAX_FACETS):
            for facet in facets:
                facet.extra_series = [c for owner, c in extras if owner.members == facet.members]
            all_facets += facets
            facets_by_factor[factor] = facets
    if not all_facets:
        return
    series = {curve for facet in all_facets for curve in facet.series}
    plotted = [curve.transition or {} for curve in series if _is_plottable(curve)]
    caption = join_sentences(
        "The transition against capacity. Lines are power laws, fitted to the filled points.",
        "Bars are 90% intervals. A slope has no interval if its curves share only one seed.",
        describe_missing_intervals(plotted),
        describe_facets(all_facets),
        f"Showing {len(plotted):,} of {len(curves):,} curves; all are in transitions/."
        * (len(plotted) < len(curves)),
    )
    row = [_build_panel(data, *item, all_facets) for item in facets_by_factor.items()]
    footnote = format_footnote(all_facets)
    yield Chart("scaling", "Transition against capacity", caption, [row], footnote)


def _is_plottable(curve: CellGroup) -> bool:
    return is_plottable(curve.transition or {})


def _build_panel(
    data: ReportData, factor: str, facets: list[Facet], all_facets: list[Facet]
) -> Panel:
    assign_titles(facets)
    figure_keys = find_varying_keys([m.settings for facet in all_facets for m in facet.members])
    panel_keys = find_varying_keys([m.settings for facet in facets for m in facet.members])
    title = data.labels.format_title(facets[0].shared_settings, set(figure_keys) - set(panel_keys))
    x_values = {curve.settings[factor] for facet in facets for curve in facet.series}
    rows = [c.transition or {} for facet in all_facets for c in facet.series if _is_plottable(c)]
    bounds = [row[column] for row in rows for column in ("point", "low", "high") if row[column]]
    y = Scale(
        f"transition {data.labels.format_key('k')}*",
        log=True,
        limits=(min(bounds) / 1.2, max(bounds) * 1.2),
    )
    fits = [_find_power_law(data, facet) for facet in facets]
    x_limits = min(x_values) / 1.2, max(x_values) * 1.2  # Also if one curve alone is plotted.
    x = Scale(data.labels.format_axis(factor), log=True, values=x_values, limits=x_limits)
    return Panel(title, x, y, partial(_plot_fits, factor, facets, fits))


def _find_power_law(data: ReportData, facet: Facet) -> Row | None:
    """Return the row of `scaling/` that was fitted to exactly the facet's uncensored members."""
    factor = str(facet.factor)
    values = [m.settings[factor] for m in facet.members if (m.transition or {})["point"]]
    for row in (row for row in data.power_laws if row["factor"] == factor):
        has_same_curves = (row["curves"], row["start"]) == (len(values), min(values, default=None))
        if (
            has_same_curves
            and data.to_group_settings(json.loads(row["config"])) == facet.shared_settings
        ):
            return row
    return None


def _plot_fits(factor: str, facets: list[Facet], fits: Sequence[Row | None], axes: Axes) -> None:
    name = f"{facets[0].labels.format_key('k')}*"

    def plot_points(curves: Sequence[CellGroup], label: str, **style: object) -> None:
        x, transitions = [c.settings[factor] for c in curves], [c.transition or {} for c in curves]
        plot_transitions(axes, x, transitions, name, False, label, linestyle="", **style)

    for index, (facet, fit) in enumerate(zip(facets, fits, strict=True)):
        style = get_model_style(index, len(facets))
        plot_points(facet.members, "\n".join([facet.title, _format_slope(fit)]), **style)
        if fit:
            x_range = np.array([fit["start"], fit["end"]])
            fitted = fit["k_at_start"] * (x_range / fit["start"]) ** fit["slope"]
            axes.plot(x_range, fitted, color=style["color"], linewidth=0.8)
        for extra in facet.extra_series:
            label = f"{facet.format_label(extra)}, not fitted"
            plot_points([extra], label, **style | {"mfc": "white"})
            if y := _get_point_or_bound(extra):
                xy = extra.settings[factor], y
                axes.annotate(facet.get_dagger(extra), xy, (-8, -2), textcoords="offset points")


def _get_point_or_bound(curve: CellGroup) -> float | None:
    row = curve.transition or {}
    return row["point"] or row["low"] or row["high"] if _is_plottable(curve) else None


def _format_slope(fit: Row | None) -> str:
    if fit is None:
        return "no fit"
    interval = "" if fit["low"] is None else "({low:z.2f} to {high:z.2f})".format(**fit)
    text = f"slope {fit['slope']:z.2f} " + interval.replace(" ", "\N{NO-BREAK SPACE}")
    return text.replace("-", "\N{MINUS SIGN}")
