"""`make gpu-check`, rehearsed on the CPU."""

import sys

import pytest

from tests.support.environments import ROOT
from trainables.checks.gpu import CASES, MODULE_CASES, check_case
from trainables.ops import cpu


def run_make(shell, tmp_path, options):
    """Some imports fail, as on a GPU host that lacks their packages."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(ray=None, numba=None, orchestrator=None)\n"
    )
    options = f"GPU_OPTIONS=--device cpu --output {tmp_path}/table.md --seconds 0.01 {options}"
    command = "make", "-C", ROOT, "gpu-check", f"GPU_PYTHON={sys.executable}", options
    out = shell(*command, PYTHONPATH=str(tmp_path)).stdout
    rows = (tmp_path / "table.md").read_text().splitlines()[4:]
    return out, [[value.strip() for value in row.split("|")[1:-1]] for row in rows]


def test_gpu_check_runs_without_ray_and_writes_the_table(shell, tmp_path):
    options = "--only '(4, 4, 4)' --runs 2 --workers 1 --sides iclsweep"
    out, (row,) = run_make(shell, tmp_path, options)
    assert "weights that differ after a resume" in out
    assert [index for index, value in enumerate(row) if value] == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_gpu_check_times_the_peers(shell, tmp_path):
    _, (row,) = run_make(shell, tmp_path, "--only 'n = 50' --runs 2 --workers 1")
    assert all(row)


@pytest.mark.parametrize("name", [*(name for name in CASES if "160" not in name), *MODULE_CASES])
def test_cpu_kernels_pass_the_agreement_check(name):
    verdicts = check_case((CASES | MODULE_CASES)[name], "cpu", "numba", 28)
    assert [verdict for verdict in verdicts if not verdict.has_passed] == []


def test_agreement_check_fails_on_a_wrong_operation(monkeypatch):
    monkeypatch.setitem(cpu._KERNELS, "mlp_block", lambda x, *_: 30 * x)
    verdicts = check_case({"task": "normal_means", "m": 4}, "cpu", "numba", 3)
    failed = [verdict.title for verdict in verdicts if not verdict.has_passed]
    assert failed == ["gradients", "training losses", "test predictions"]
