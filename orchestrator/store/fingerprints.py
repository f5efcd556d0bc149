"""The fingerprints that a store has recorded for each edit of each plug-in."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from orchestrator.errors import MissingFileError
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import FINGERPRINTS
from trainables.checks.code_fingerprint import PYTHON_VERSION
from trainables.checks.fingerprint import Fingerprint, Probe, list_differences
from trainables.checks.fingerprint_cache import FingerprintCache
from trainables.component import Component
from trainables.settings import compute_digest

_Records = dict[str, dict[str, tuple[dict[str, Any], Fingerprint]]]
"""By full version and probe key: the probe and its fingerprint."""
_CodeRecords = dict[str, dict[str, Fingerprint]]
"""By full version and Python version: the fingerprint of the code."""


def _get_path(component: Component, suffix: str = "") -> str:
    digest = compute_digest([component.kind, component.name, component.version])
    return f"{FINGERPRINTS}/{digest}{suffix}.json"


def _get_code_path(component: Component) -> str:
    return _get_path(component, "-code")


class FingerprintIndex:
    """Compares the code that is imported now with a store's records."""

    def __init__(self, store: Store, current: FingerprintCache | None = None) -> None:
        self.store, self.current = store, current or FingerprintCache()
        self._files: dict[str, Any] = {}
        self._verdicts: dict[tuple[str, str], bool | None] = {}
        self._changed_paths: set[str] = set()

    def _read_file(self, path: str, content_type: Any) -> Any:
        def parse_records(content: pa.Buffer) -> Any:
            return TypeAdapter(content_type).validate_json(bytes(content))

        if path not in self._files:
            try:
                self._files[path] = self.store.parse(path, parse_records)
            except MissingFileError:
                self._files[path] = {}
        return self._files[path]

    def _get_records(self, component: Component) -> tuple[str, _Records]:
        return (path := _get_path(component)), self._read_file(path, _Records)

    def _get_code_records(self, component: Component) -> _CodeRecords:
        return self._read_file(_get_code_path(component), _CodeRecords)

    def list_versions(self, component: Component) -> list[str]:
        """Return the recorded full versions, oldest first."""
        versions = {*self._get_records(component)[1], *self._get_code_records(component)}
        return sorted(versions, key=lambda version: int(version.partition(".")[2] or 0))

    def has_code_record(self, component: Component) -> bool:
        """Return whether `component.full_version` has one for any Python version."""
        return component.full_version in self._get_code_records(component)

    def list_edits(self, component: Component) -> list[str] | None:
        """Return the definitions that differ from those of `component.full_version`.

        None means that the store has no record of that code for this Python version.
        """
        actual = self.current.get_code(component)
        expected = self._get_code_records(component).get(component.full_version, {})
        if PYTHON_VERSION not in expected:
            return None
        return list_differences(expected[PYTHON_VERSION], actual)

    def compare_code(self, component: Component, probes: Iterable[Probe] = ()) -> bool | None:
        """Return whether the code computes what is recorded for `component.full_version`.

        `probes` are the uses that must work now. None means that nothing could be compared.
        """
        path, records = self._get_records(component)
        if (verdict_key := (path, component.full_version)) in self._verdicts:
            return self._verdicts[verdict_key]
        required, verdicts = {probe.key: probe for probe in probes}, []
        for key, (values, expected) in records.get(component.full_version, {}).items():
            if probe := required.get(key) or self._rebuild_probe(component.kind, values, key):
                actual = self.current.get_outputs(probe)
                if actual or key in required:
                    verdicts.append(bool(actual) and not list_differences(expected, actual))
        self._verdicts[verdict_key] = all(verdicts) if verdicts else None
        return self._verdicts[verdict_key]

    def _rebuild_probe(self, kind: str, values: dict[str, Any], key: str) -> Probe | None:
        """Return None if the probe's inputs can no longer be produced."""
        try:
            probe = Probe.from_dict(kind, values)
        except ValueError:
            return None
        is_stale = any(self.compare_code(c) is False for c in probe.dependencies if c.is_plug_in)
        return None if is_stale or probe.key != key else probe

    def add_probes(self, component: Component, probes: Iterable[Probe]) -> None:
        """Record the current fingerprints under `component.full_version`, in memory."""
        path, records = self._get_records(component)
        entries = records.setdefault(component.full_version, {})
        self._verdicts[path, component.full_version] = True
        for probe in probes:
            stored = entries[probe.key][1] if probe.key in entries else {}
            if (merged := self.current.get_outputs(probe) | stored) != stored:
                entries[probe.key] = probe.to_dict(), merged
                self._changed_paths.add(path)
        by_python = self._get_code_records(component).setdefault(component.full_version, {})
        stored = by_python.get(PYTHON_VERSION, {})
        if (merged := self.current.get_code(component) | stored) != stored:
            by_python[PYTHON_VERSION] = merged
            self._changed_paths.add(_get_code_path(component))

    def save_records(self) -> None:
        for path in self._changed_paths:
            self.store.write(path, json.dumps(self._files[path]).encode())
