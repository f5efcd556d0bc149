"""The manifest of each sweep: its grid, its cells and its provenance."""

import json
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pydantic import TypeAdapter

from orchestrator.errors import MissingFileError
from orchestrator.eval_spec import EvalSpec
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import SWEEPS
from orchestrator.store.tables import read_part, write_part
from orchestrator.version import __version__


@dataclass(frozen=True)
class SweepManifest:
    """One `run`, as `sweeps/NNNNNN.json` stores it. Field names are the stored keys."""

    number: int = 0
    name: str | None = None
    grid: str | None = None
    overrides: Sequence[str] = ()
    transitions: Mapping[str, Any] = field(default_factory=dict)
    report: Mapping[str, Any] = field(default_factory=dict)
    cells: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The ids of the requested cells, by the text of their evaluation spec."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """All other stored keys."""

    @property
    def cell_ids(self) -> set[str]:
        return {cell_id for cell_ids in self.cells.values() for cell_id in cell_ids}

    def to_json(self) -> str:
        values = dict(vars(self))
        return json.dumps({**values.pop("provenance"), **values}, indent=1)

    @classmethod
    def from_json(cls, content: pa.Buffer) -> Self:
        """Parse a record, or raise `ValueError`."""
        values = TypeAdapter(dict).validate_json(bytes(content))
        if "number" not in values or "cells" not in values:
            raise ValueError("it has no `number` or no `cells`")
        field_values = {f.name: values.pop(f.name) for f in fields(cls) if f.name in values}
        manifest = TypeAdapter(cls).validate_python(field_values | {"provenance": values})
        for text in manifest.cells:
            EvalSpec.parse(text)
        return manifest


def _get_path(number: int, suffix: str) -> str:
    return f"{SWEEPS}/{number:06d}.{suffix}"


def read_manifest(store: Store, number: int) -> SweepManifest | None:
    try:
        return store.parse(_get_path(number, "json"), SweepManifest.from_json)
    except MissingFileError:
        return None


def read_latest_manifest(store: Store) -> SweepManifest:
    """Return the manifest of the last `run`, or an empty one."""
    manifests = (read_manifest(store, number) for number in reversed(list_sweep_numbers(store)))
    return next(filter(None, manifests), SweepManifest())


def list_sweep_numbers(store: Store) -> list[int]:
    """Return the sorted numbers of all sweeps, including those that have lost one of two files."""
    stems = {name.partition(".")[0] for name in store.list_files(SWEEPS)}
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def write_manifest(
    store: Store, manifest: SweepManifest, specs: Mapping[str, EvalSpec], planned: pa.Table
) -> None:
    """Write `manifest` with the cells of `specs`. `planned` describes the pending cells."""
    cells: dict[str, list[str]] = {}
    for cell_id, spec in specs.items():
        cells.setdefault(spec.text, []).append(cell_id)
    write_part(store, _get_path(manifest.number, "parquet"), planned)
    content = replace(manifest, cells=cells).to_json().encode()
    store.write(_get_path(manifest.number, "json"), content)


def read_planned_cells(store: Store, manifest: SweepManifest) -> list[dict[str, Any]]:
    try:
        return list(read_part(store, _get_path(manifest.number, "parquet")).to_pylist())
    except MissingFileError:
        return []


def _get_commit(directory: Path) -> str | None:
    """Return the commit of the checkout that tracks `directory`, plus `-dirty` if modified."""

    def run_git(*arguments: str) -> str:
        result = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, check=True)
        return result.stdout.decode().strip()

    try:
        run_git("ls-files", "--error-unmatch", ".")
        return run_git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    except (OSError, subprocess.CalledProcessError):
        return None


def get_iclsweep_commit() -> str | None:
    return _get_commit(Path(__file__).parent)


def collect_provenance(grid_path: Path) -> dict[str, Any]:
    packages = (package.metadata for package in metadata.distributions())  # Each access parses.
    versions = {package["Name"]: package["Version"] for package in packages}
    return {
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "iclsweep_commit": get_iclsweep_commit(),
        "grid_file": grid_path.name,
        "grid_commit": _get_commit(grid_path.resolve().parent),
        "python": sys.version.split()[0],
        "platform": platform.platform(),
        "versions": versions | {"iclsweep": __version__},  # A checkout may have no metadata.
    }
