"""An empty virtual environment, like a new user's."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMALL_GRID_OPTIONS = "--set", "k=[1, 8]", "--set", "m=4", "--set", "epochs=200", "--set", "seed=0"


@contextmanager
def create_environment(shell):
    """Yield the new environment's `bin`, which replaces the tests' `bin` on the shell's PATH."""
    directory = shell.directory / "environment"
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    shell.environment["PATH"] = os.pathsep.join([str(directory / "bin"), os.defpath])
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # Without bytecode, Ray times out.
        shell.environment.pop(name, None)
    try:
        yield directory / "bin"
    finally:
        shutil.rmtree(directory)  # It uses gigabytes of disk.
