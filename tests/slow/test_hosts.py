"""Hosts on which Ray starts badly, and clusters whose nodes leave or have unsuitable GPUs."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support import clusters
from tests.support.environments import ROOT
from tests.support.grids import SMALL_GRID
from tests.support.processes import build_read_only_prefix, kill_process_tree
from tests.support.tables import read_metrics
from tests.support.trial_gate import BLOCKING_GRID, LOGICAL_GPU_GRID, TrialGate

pytestmark = [pytest.mark.ray, pytest.mark.slow]

ONE_CELL_GRID = SMALL_GRID.replace("[2, 4]", "2")
SHORT_TIMEOUT_SCRIPT = """
from orchestrator import cli
from orchestrator.cluster import nodes, pool
pool.STALL_SECONDS, pool.REPLACEMENT_TIMEOUT_SECONDS, nodes.WORKER_START_TIMEOUT_SECONDS = {}
cli.main()
"""


def build_command(*timeouts):
    return sys.executable, "-c", SHORT_TIMEOUT_SCRIPT.format(timeouts)


def inject_start_code(shell, script_name, code):
    """Run `code` at the start of each Python process whose script is `script_name`."""
    (directory := shell.directory / "site").mkdir()
    condition = f"{script_name!r} in next((a for a in sys.orig_argv if a.endswith('.py')), '')"
    source = f"import os, pathlib, sys, time\nif {condition}:\n    {code}\n"
    (directory / "sitecustomize.py").write_text(source)
    shell.environment["PYTHONPATH"] = str(directory)


def test_start_is_retried_when_rays_agent_is_late(shell, write_grid, tmp_path):
    marker = f"pathlib.Path({str(tmp_path / 'late')!r})"
    code = f"{marker}.exists() or ({marker}.touch(), time.sleep(600))"
    inject_start_code(shell, "dashboard/agent.py", code)
    stderr = shell("iclsweep", "run", write_grid(ONE_CELL_GRID)).stderr
    assert "Ray did not start. Retrying." in stderr
    assert "Traceback" not in stderr


def test_sweep_exits_when_no_worker_can_start(shell, write_grid):
    inject_start_code(shell, "fork_client.py", "os._exit(1)")
    stderr = shell(*build_command(1, 0, 5), "run", write_grid(ONE_CELL_GRID), status=1).stderr
    assert "k2 to start, which needs 1 CPU" in stderr
    (line,) = (line for line in stderr.splitlines() if "Ray started no worker process" in line)
    log_path = Path(line.split("See ")[1].split()[0])
    assert log_path.exists()
    shutil.rmtree(log_path.parents[3])


def test_sweep_runs_with_read_only_installation_and_home(shell, write_grid, tmp_path):
    for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"):
        shell.environment.pop(name, None)
    prefix = build_read_only_prefix(sys.prefix, ROOT, tmp_path / "home")
    result = shell(*prefix, "iclsweep", "run", write_grid(ONE_CELL_GRID), TMPDIR=str(tmp_path))
    assert "Traceback" not in result.stderr
    assert (tmp_path / "results/grid/report.html").exists()


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head with no CPUs, whose Python environment has a space in its path."""
    project = tmp_path_factory.mktemp("project") / "My Projects"
    project.mkdir()
    (project / "environment").symlink_to(sys.prefix)
    command = project / "environment/bin/python", *clusters.HEAD_COMMAND[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "HEAD_COMMAND", command)
        with clusters.Cluster(project).run_head(cpus=0) as cluster:
            yield cluster


def test_job_on_cluster_without_cpus_exits_at_once(head):
    head.write_grid("job.yaml", ONE_CELL_GRID)
    stdout = head("ray", "job", "submit", "./job.yaml", status=1).stdout
    assert "the cluster has 0 CPUs" in stdout


def test_sweep_waits_for_smaller_replacement_node_and_exits_without_one(head):
    head.write_grid("wide.yaml", BLOCKING_GRID.replace("m: 4", "m: 256").replace("[2, 4]", "2"))
    for timeout, status in ((5, 1), (300, 0)):
        gate = TrialGate(head)
        with head.run_worker(cpus=4) as node:
            command = *build_command(30, timeout, 120), "run", "wide.yaml", "--set=epochs=20"
            run = head.start(*command, "--set=batch_size=512")
            gate.wait_for_trials(1, run)
            kill_process_tree(node)
        next(line for line in run.stderr if "for a node with a CPU core to join" in line)
        if status:
            assert "the cluster has 0 CPUs" in head.finish(run, status).stderr
    gate.release()
    with head.run_worker(cpus=1):
        head.finish(run)
    assert len(read_metrics(head.directory / "results/wide")) == 6


GREEDY_PLUG_IN = """
import os, pathlib, ray
from logical_gpu_task import LogicalGpuTask

class Greedy(LogicalGpuTask):
    def during(self, step):
        if size := os.environ.get("LOGICAL_GPU_GIB"):
            fraction = ray.get_runtime_context().get_assigned_resources()["GPU"]
            with (pathlib.Path.home() / "attempts").open("a") as attempts:
                print(os.getpid(), fraction, size, file=attempts)
            if fraction * int(size) < 50:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        return self
"""


def test_run_moves_to_larger_fraction_and_gpu_in_new_processes_and_avoids_unusable_gpu(head):
    TrialGate(head)
    (head.directory / "greedy.py").write_text(GREEDY_PLUG_IN)
    grid = LOGICAL_GPU_GRID.replace("logical_gpu_task:LogicalGpuTask", "greedy:Greedy")
    head.write_grid("greedy.yaml", grid + "resources: {gpu: 0.25}")
    with (
        head.run_worker(gpus=["0"], gpu_gib=""),
        head.run_worker(gpus=["1"], gpu_gib=40),
        head.run_worker(gpus=["2"], gpu_gib=80),
    ):
        log = head("iclsweep", "run", "greedy.yaml", "--set=k=2", "--set=epochs=5").stderr
    assert log.count("has a GPU that torch cannot use") == 1
    assert "Training on 2 GPUs (40 to 80 GiB)" in log
    assert "will resume" not in log
    attempts = list(dict.fromkeys((head.directory / "home/attempts").read_text().splitlines()))
    pids, fractions, sizes = zip(*map(str.split, attempts), strict=True)
    assert len(set(pids)) == len(pids)
    assert (fractions[:3], sizes[-1]) == (("0.25", "0.5", "1.0"), "80")


def test_packs_share_one_named_trial_and_resume_after_its_crash(head):
    gate = TrialGate(head)
    with (head.directory / "logical_gpu_task.py").open("a") as plug_in:
        plug_in.write("from orchestrator.planning import sharing\nsharing._MIN_SECONDS = 0\n")
    blocking = head.directory / "blocking_task.py"  # The warm-ups pass the gate.
    blocking.write_text(blocking.read_text().replace("step > 10", "step > 400"))
    head.write_grid("depths.yaml", LOGICAL_GPU_GRID.replace("l: 1", "l: [1, 2, 3]"))
    with head.run_worker(cpus=4, gpus=["0"]):
        sweep = head.start("iclsweep", "run", "depths.yaml", "--set=epochs=[5, 6000]")
        (trial,) = gate.wait_for_trials(1, sweep)
        assert trial["title"].startswith("ray::logical_gpu_task:LogicalGpuTask m4 l3 h1 k2-4 and 2")
        assert 0 < trial["gpu_fraction"] < 1
        os.kill(trial["pid"], signal.SIGKILL)
        gate.release()
        log = head.finish(sweep).stderr
    assert log.count("was interrupted and will resume") == 3
    assert "other short trials" not in log
    assert len(read_metrics(head.directory / "results/depths")) == 3 * 2 * 2 * 6
