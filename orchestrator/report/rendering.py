"""Render a store's results as one HTML page and a set of figure files."""

import base64
from typing import Any

import jinja2

from orchestrator.report import tables
from orchestrator.report.cache import TEMPLATE_DIRECTORY
from orchestrator.report.chart import Chart
from orchestrator.report.data import ReportData
from orchestrator.report.drawing import PNG_DPI, draw_chart
from orchestrator.report.figures import build_all_charts
from orchestrator.report.formatting import format_count
from orchestrator.store.filesystem import Store
from orchestrator.store.index import SweepStatus

_PAGE_DPI = 150
"""Pixels per inch on the page: enough to read a figure's smallest text without zooming."""


def render_report(store: Store, figure_directory: str) -> tuple[str, dict[str, bytes]]:
    """Return the HTML, and the contents by name of the files it links to in `figure_directory`."""
    # Read before the data, so that the status never counts cells that the page lacks.
    sweep_status = SweepStatus.read(store)
    data, files = ReportData(store), dict[str, bytes]()
    figures = [_render_chart(chart, files) for chart in build_all_charts(data)]
    transition_tables = tables.build_transition_tables(data)
    causes, omitted_cause_count = tables.summarize_failures(data)
    loader = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    page = template.render(
        format_count=format_count,
        manifest=data.manifest,
        sweep_status=sweep_status,
        cell_count=len(data.cells),
        earlier_cell_count=len(data.cells.keys() - data.manifest.cell_ids),
        validation_only_count=data.validation_only_count,
        axis=data.axis,
        transition_tables=transition_tables,
        nearest_step_table=tables.build_nearest_step_table(data),
        batch_crossing_table=tables.build_batch_crossing_table(data),
        scaling_table=tables.build_scaling_table(data),
        risk_table=None if transition_tables else tables.build_risk_table(data),
        search_table=tables.build_search_table(data),
        figures=figures,
        figure_directory=figure_directory,
        causes=causes,
        omitted_cause_count=omitted_cause_count,
        sweeps=tables.read_provenance(data),
    )
    return page, files


def _render_chart(chart: Chart, files: dict[str, bytes]) -> dict[str, Any]:
    """Add the chart's PNG and PDF to `files`, and return its template variables."""
    figure = draw_chart(chart)
    files[f"{chart.name}.png"] = png = figure.to_bytes("png", PNG_DPI)
    files[f"{chart.name}.pdf"] = figure.to_bytes("pdf")
    frames = [(frame.title, draw_chart(frame)) for frame in chart.frames]
    return {
        "chart": chart,
        "image": _embed_png(png, figure.get_figwidth()),
        "frames": [
            _embed_png(frame.to_bytes("png", _PAGE_DPI), frame.get_figwidth()) | {"title": title}
            for title, frame in frames
        ],
    }


def _embed_png(png: bytes, width_inches: float) -> dict[str, Any]:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"source": source, "width": round(width_inches * _PAGE_DPI)}
