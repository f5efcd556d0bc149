"""The fingerprints of one process's plug-ins, and their comparison with another process's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainables.checks.code_fingerprint import fingerprint_code
from trainables.checks.fingerprint import Fingerprint, Probe, list_differences
from trainables.component import Component


class Expectation(NamedTuple):
    """The driver's fingerprints of one use of a plug-in."""

    probe: Probe
    code: Fingerprint
    outputs: Fingerprint


class PlugInMismatchError(Exception):
    """A worker's plug-in is not the one that the driver has."""


class FingerprintCache:
    """Computes each fingerprint once. A sweep has one, because a plug-in may change between two."""

    def __init__(self) -> None:
        self._code: dict[type, Fingerprint] = {}
        self._outputs: dict[tuple[type, str], Fingerprint] = {}

    def get_code(self, component: Component) -> Fingerprint:
        if (cls := type(component)) not in self._code:
            self._code[cls] = fingerprint_code([cls])
        return self._code[cls]

    def get_outputs(self, probe: Probe) -> Fingerprint:
        if (key := (type(probe.subject), probe.key)) not in self._outputs:
            self._outputs[key] = probe.compute_fingerprint()
        return self._outputs[key]

    def build_expectations(self, probes: Iterable[Probe]) -> list[Expectation]:
        unique = {(type(probe.subject), probe.key): probe for probe in probes}.values()
        return [Expectation(p, self.get_code(p.subject), self.get_outputs(p)) for p in unique]

    def verify_expectations(self, expectations: Sequence[Expectation]) -> None:
        """Raise `PlugInMismatchError` unless this process has the same code and outputs."""
        for probe, code, _ in expectations:
            if names := list_differences(code, self.get_code(probe.subject)):
                raise PlugInMismatchError(
                    f"{probe.subject.name} differs between the driver and a worker, in "
                    f"{', '.join(names)}. Workers import a plug-in from its file, so they see no "
                    "change that was made in memory. Make the value a setting of the class, or "
                    "put the change in the file and start Python again."
                )
        for probe, _, expected in expectations:
            actual = self.get_outputs(probe)
            if names := list_differences(expected, actual):
                # An output that is random in any process, such as a timing, is no evidence.
                random_names = list_differences(actual, probe.compute_fingerprint())
                if names := [name for name in names if name not in random_names]:
                    raise PlugInMismatchError(
                        f"{probe.subject.name} computes other values on a worker than on the "
                        f"driver: {', '.join(names[:5])}. Check the files, environment variables, "
                        "libraries and global state that it reads."
                    )
