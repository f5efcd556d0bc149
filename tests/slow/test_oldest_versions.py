"""A checkout on the oldest versions that the manual promises. It downloads several GB."""

import json
import os
import re
import shutil
import subprocess
import tomllib

import pandas as pd
import pytest

from tests.support.environments import ROOT, SMALL_GRID_OPTIONS
from tests.support.shell import Shell

pytestmark = pytest.mark.slow

PYTHON = "3.12"
PINS = "torch==2.11.*", "triton==3.6.*", "numpy<2.4"
"""Triton 3.6's interpreter fails with a later numpy. A GPU does not use it."""
TESTS = "ops/test_cuda_kernels.py", "models", "optimizers", "training"


def install_packages(python, *requirements):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PINS, *requirements], check=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Yield an interpreter that has only the packages that the GPU guide lists."""
    directory = tmp_path_factory.mktemp("oldest")
    uv = shutil.which("uv") or ROOT / ".uv/bin/uv"
    subprocess.run([uv, "venv", "--quiet", "--python", PYTHON, directory], cwd="/", check=True)
    interpreter = directory / "bin/python"
    subprocess.run([interpreter, "-m", "ensurepip"], check=True)
    guide = (ROOT / "docs/guides/gpu.md").read_text()
    install_packages(interpreter, *re.search(r"^pip install ([a-z ]+?) +#", guide, re.M)[1].split())
    yield interpreter
    shutil.rmtree(directory)


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.environment["PYTHONPATH"] = str(ROOT)
    return shell


def test_gpu_check_runs_with_the_guides_packages(python, shell, tmp_path):
    options = f"--device cpu --only llama --runs 2 --workers 1 --output {tmp_path}/table.md"
    shell("make", "-C", ROOT, "gpu-check", f"GPU_PYTHON={python}", f"GPU_OPTIONS={options}")
    table = (tmp_path / "table.md").read_text()
    assert re.search(r"torch 2\.11\.\d+, triton 3\.6\.", table)


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(python, shell, architecture):
    script = ROOT / "tests/support/offline_compiler.py"
    out = shell(python, script, architecture, "fp32", "tf32", "bf16", TRITON_INTERPRET="0").stdout
    assert "_matmul_kernel" in json.loads(out)


def test_training_tests_and_quickstart_pass(python, shell):
    """It is last, because it installs the other dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    install_packages(python, *project["dependencies"], "pytest", "hypothesis")
    paths = [ROOT / "tests/trainables" / name for name in TESTS]
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run([python, "-m", "pytest", "-q", *paths], cwd=ROOT, env=environment, check=True)
    script = "from orchestrator.cli import main; main()"
    shell(python, "-c", script, "run", "quickstart", "--debug", *SMALL_GRID_OPTIONS)
    store = shell.directory / "results/quickstart"
    assert len(pd.read_parquet(store / "cells")) == 2
    manifest = json.loads((store / "sweeps/000001.json").read_text())
    assert manifest["python"].startswith(PYTHON)
