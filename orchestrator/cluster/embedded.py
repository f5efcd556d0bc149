"""Runs the embedded Ray in a child process, which has its own environment and process group."""

import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from orchestrator.cluster import host
from orchestrator.environment import build_ray_environment
from orchestrator.errors import StoreError, SweepError, UsageError

_NODE_SCRIPT = Path(__file__).with_name("embedded_node.py")
_MAX_START_ATTEMPTS = 3
"""On a loaded machine, Ray's agent can miss a fixed timeout of 15 s, which ends the node."""
_OBJECT_STORE_BYTES = 2**28

log = logging.getLogger(__name__)


def build_node_options(directory: Path) -> dict[str, object]:
    """Return the arguments of `ray.init`. Ray's own detection ignores a job's limits."""
    return {
        "num_cpus": host.count_usable_cores(),
        "_memory": max(host.get_usable_memory_bytes() - _OBJECT_STORE_BYTES, _OBJECT_STORE_BYTES),
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": str(directory / "r"),  # Ray makes it world-writable, unlike `directory`.
    }


class EmbeddedRay:
    """A Ray node that starts on request, and stops when the context exits.

    Its logs are then deleted, unless they may explain an error.
    """

    def __init__(self) -> None:
        self.token, self._is_used = secrets.token_hex(32), False
        self._node: subprocess.Popen[str] | None = None
        self._directory: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._stop_node()
        directory, self._directory = self._directory, None
        is_unexplained = isinstance(error, Exception) and not isinstance(
            error, UsageError | StoreError
        )
        if directory and not (is_unexplained and self._is_used):
            shutil.rmtree(directory, ignore_errors=True)

    def _stop_node(self) -> None:
        if self._node:
            self._node.communicate("\n")  # Closing is not enough if the caller has forked since.
            self._node = None

    def launch(self) -> "subprocess.Popen[str]":
        """Start the node's process, unless it is running. It does not wait for Ray."""
        if self._node:
            return self._node
        if not self._directory:
            directory = tempfile.mkdtemp(prefix="iclsweep-", dir=host.find_temp_parent())
            self._directory = Path(directory)
            self._python = host.link_python(self._directory / "python")
        options = json.dumps(build_node_options(self._directory))
        variables = build_ray_environment(self._directory / "home") | {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_enable_metrics_collection": "0",  # These two are only for a dashboard.
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_worker_prestart": "0",  # Tune's trials cannot use such workers.
            "RAY_prestart_worker_first_driver": "0",
        }
        self._log_path = self._directory / "start.log"
        with self._log_path.open("a") as log_file:
            self._node = subprocess.Popen(
                (self._python, "-P", str(_NODE_SCRIPT), options),
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                start_new_session=True,
            )
        return self._node

    def wait_for_address(self) -> str:
        """Launch the node if necessary, and return its address once Ray has started."""
        self._is_used = True
        for attempt in range(_MAX_START_ATTEMPTS):
            if attempt:
                log.warning("Ray did not start. %s Retrying.", host.describe_load())
            stdout = self.launch().stdout
            if stdout and (address := stdout.readline().strip()):
                return address
            self._stop_node()
        cause = self._log_path.read_text().strip().rpartition("\n")[2]
        raise SweepError(
            f"Ray did not start in {_MAX_START_ATTEMPTS} attempts: {cause.rstrip('.')}. "
            f"{host.describe_start_failure()} See {self._log_path}"
        )
