"""Runs commands as a user would."""

import os
import subprocess
import sys
from pathlib import Path

BIN_DIRECTORY = Path(sys.executable).parent


def build_user_environment(home):
    """Omit Ray's variables: iclsweep must be safe without any that its caller sets."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables["RAY_worker_niceness"] = "0"  # Otherwise other tests starve the trials of CPU.
    path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    return variables | {"HOME": str(home), "PATH": path}


class Shell:
    """Runs the real commands in `directory`, with a separate HOME."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "home").mkdir(exist_ok=True)
        self.environment = build_user_environment(directory / "home")

    def start(self, *command, **variables):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.directory,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *command, status=0, **variables):
        return self.finish(self.start(*command, **variables), status)

    @staticmethod
    def finish(process, status=0):
        try:
            stdout, stderr = process.communicate(timeout=400)
        finally:
            process.kill()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)
