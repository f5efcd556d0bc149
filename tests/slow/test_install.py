"""Installs into new environments outside the checkout. Each downloads the pinned packages."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support.environments import ROOT, SMALL_GRID_OPTIONS, create_environment

pytestmark = [pytest.mark.slow, pytest.mark.ray]


def run_quickstart(shell, bin_directory, *options):
    """Run the quickstart, check its report, and return the primary transitions."""
    module_path = shell("python", "-c", "import orchestrator; print(orchestrator.__file__)").stdout
    assert Path(module_path).is_relative_to(bin_directory.parent)
    stdout = shell("iclsweep", "run", "quickstart", *options).stdout
    store = shell.directory / "results/quickstart"
    assert f"Report: {store / 'report.html'}" in stdout
    assert "Phase diagram" in (store / "report.html").read_text()
    assert (store / "figures/risk-by-k.pdf").read_bytes().startswith(b"%PDF")
    return pd.read_parquet(store / "transitions").query("primary")


def install_package(bin_directory, target):
    options = "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"
    subprocess.run([bin_directory / "pip", "install", *options, target], check=True)


def test_wheel_install_runs_quickstart(shell, tmp_path):
    """`build` builds the wheel from the sdist, which cannot contain symbolic links."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    with create_environment(shell) as bin_directory:
        install_package(bin_directory, next(tmp_path.glob("iclsweep-*.whl")))
        transitions = run_quickstart(shell, bin_directory)
        markers = bin_directory.parent.glob("lib/*/site-packages/*/py.typed")
        assert {"orchestrator", "trainables"} <= {marker.parent.name for marker in markers}
    assert list(transitions.status) == ["ok"] * 4
    narrow, wide = transitions.query("epochs == 2700").itertuples()
    assert narrow.high < wide.low


def test_git_install_runs_quickstart(shell):
    """It installs the last commit, so it also detects a file that was never committed."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a checkout")
    with create_environment(shell) as bin_directory:
        install_package(bin_directory, f"git+{ROOT.as_uri()}")
        assert len(run_quickstart(shell, bin_directory, *SMALL_GRID_OPTIONS)) == 1
