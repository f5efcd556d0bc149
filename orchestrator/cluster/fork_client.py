"""The script that Ray runs to start a worker. It has `fork_server.py` fork one, if it can.

Otherwise it executes Ray's own launcher. It imports only the standard library, to start quickly.
"""

import argparse
import json
import os
import signal
import socket
import sys
from contextlib import suppress

SOCKET_VARIABLE, LAUNCHER_VARIABLE = "ICLSWEEP_FORK_SOCKET", "ICLSWEEP_RAY_LAUNCHER"
_LATE_VARIABLES = {"ICLSWEEP_ENVIRONMENT_ID", "PL_DISABLE_FORK", "RAY_CHDIR_TO_TRIAL_DIR"}
"""Those of a sweep's runtime environments. No library reads them when it is imported."""


def build_request(arguments: list[str]) -> dict[str, object] | None:
    """Return the worker's command and variables, or None if it needs a new interpreter."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    options, command = parser.parse_known_args(arguments)
    context = json.loads(options.context)
    variables = context.pop("env_vars", {})
    if (
        not command[0].endswith("default_worker.py")  # Ray Client's server starts here too.
        or context.pop("py_executable", sys.executable) != sys.executable
        or any(context.values())
        or variables.keys() - _LATE_VARIABLES
    ):
        return None
    return {"command": command, "variables": os.environ | variables}


def _run_worker(arguments: list[str]) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        if request := build_request(arguments):
            connection.connect(os.environ[SOCKET_VARIABLE])
            connection.sendall(json.dumps(request).encode() + b"\n")
            if connection.recv(1):
                connection.recv(1)  # It returns when the worker exits.
                return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # Ray stops a worker with it.
    os.execv(sys.executable, [sys.executable, os.environ[LAUNCHER_VARIABLE], *arguments])


if __name__ == "__main__":
    _run_worker(sys.argv[1:])
