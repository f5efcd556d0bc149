"""`iclsweep report`: write the page and its figures, unless they are up to date."""

import json

from orchestrator.report.cache import compute_report_fingerprint
from orchestrator.store.filesystem import Store

PAGE_FILE, FIGURE_DIRECTORY = "report.html", "figures"
_INDEX_FILE = f"{FIGURE_DIRECTORY}/_index.json"
"""Records the report's fingerprint (`made_from`) and the figure files that it wrote (`files`)."""


def write_report(store: Store) -> str:
    """Write the report if it is stale or incomplete, and return the page's location."""
    # Computed before the tables are read, so that rows written meanwhile make the report stale.
    fingerprint = compute_report_fingerprint(store)
    stored_fingerprint, indexed_names = _read_index(store)
    missing_names = indexed_names - set(store.list_files(FIGURE_DIRECTORY))
    if stored_fingerprint != fingerprint or missing_names or not store.exists(PAGE_FILE):
        _write_files(store, fingerprint, previous_names=indexed_names - missing_names)
    return f"{store}/{PAGE_FILE}"


def _write_files(store: Store, fingerprint: str, previous_names: set[str]) -> None:
    from orchestrator.report.rendering import render_report

    page, figures = render_report(store, FIGURE_DIRECTORY)
    # Index the names first, so that the next call cleans up if this one is interrupted.
    _write_index(store, None, previous_names | figures.keys())
    for name, content in figures.items():
        store.write(f"{FIGURE_DIRECTORY}/{name}", content)
    store.write(PAGE_FILE, page.encode(errors="replace"))
    for name in previous_names - figures.keys():
        store.remove(f"{FIGURE_DIRECTORY}/{name}")
    _write_index(store, fingerprint, set(figures))


def _read_index(store: Store) -> tuple[str | None, set[str]]:
    try:
        index = json.loads(store.read(_INDEX_FILE))
        return index["made_from"], set(index["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None, set()


def _write_index(store: Store, fingerprint: str | None, names: set[str]) -> None:
    index = {"made_from": fingerprint, "files": sorted(names)}
    store.write(_INDEX_FILE, json.dumps(index).encode())
