"""Fault injection on real clusters, disks and servers. Results must match a fault-free run."""

import json
import random
import shutil
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.support.clusters import Cluster
from tests.support.environments import ROOT
from tests.support.grids import SMALL_GRID
from tests.support.processes import (
    assert_all_exit,
    build_private_mount_prefix,
    is_alive,
    list_descendants,
    wait_until,
)
from tests.support.tables import assert_same_run, read_metrics
from tests.support.trial_gate import BLOCKING_GRID, BLOCKING_TASK, TrialGate

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SUPPORT = ROOT / "tests/support"


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head with no CPUs, so that each test starts the workers that it needs."""
    with Cluster(tmp_path_factory.mktemp("project")).run_head(cpus=0) as cluster:
        yield cluster


@pytest.fixture
def gate_and_expected(head, sweep, tmp_path):
    """Yield a trial gate, and the store that its grid produces without faults."""
    grid, gate = BLOCKING_GRID + "resources: {pack: 2}", TrialGate(head)
    head.write_grid("blocking.yaml", grid)
    shutil.copy(SUPPORT / "blocking_task.py", tmp_path)
    sweep(grid)
    with head.run_worker(cpus=2):
        yield gate, tmp_path / "store"


@pytest.mark.parametrize("seed", [0, 1])
def test_sweep_survives_ten_kills_of_trials_nodes_and_driver(head, seed):
    gate, store, rng = TrialGate(head), head.directory / f"killed-{seed}", random.Random(seed)
    shutil.copy(SUPPORT / "slow_writes.py", head.directory)
    epochs = [*range(10, 300, 10), 1000]
    grid = BLOCKING_GRID.replace(BLOCKING_TASK, "slow_writes:SlowTask")
    grid = grid.replace("[5, 1000]", str(epochs))
    head.write_grid("killed.yaml", grid.replace("[2, 4]", "[1, 2, 3, 4]") + "resources: {pack: 2}")
    command = "iclsweep", "run", "killed.yaml", "--results"
    kinds = [("trial", 3), ("node", 1), ("driver", 1)]
    kills = [(kind, during_write) for kind, n in kinds for during_write in n * (True, False)]

    def read_step_counts():
        return {int(path.stem): path.stat().st_size for path in gate.path.glob("*.steps")}

    def find_training_processes():
        pids = read_step_counts()
        alive = [p for p in psutil.process_iter() if p.pid in pids and is_alive(p)]
        return alive if len(alive) >= 2 else None

    with ExitStack() as stack:
        nodes = [stack.enter_context(head.run_worker()) for _ in range(2)]
        driver, partial_files = head.start(*command, store), []
        stack.callback(lambda: driver.kill())
        for kind, during_write in rng.sample(kills, len(kills)):
            trials = wait_until(find_training_processes, driver)
            time.sleep(rng.uniform(0, 3))
            target = psutil.Process(driver.pid) if kind == "driver" else rng.choice(trials)
            processes = [target]
            if kind == "node":
                node = next(node for node in nodes if target in list_descendants(node))
                processes += [*list_descendants(node), psutil.Process(node.pid)]
            if during_write:
                partial_files.append(suspend_during_write(target))
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            assert_all_exit(trials if kind == "driver" else processes)
            assert not during_write or partial_files[-1].exists()
            read_metrics(store)
            if kind == "node":
                nodes.append(stack.enter_context(head.run_worker()))
            elif kind == "driver":
                print(head.finish(driver, -9).stderr)
                driver = head.start(*command, store)
        gate.release()
        print(head.finish(driver).stderr)
        repeated_steps = sum(read_step_counts().values()) - 4 * 1000
        head(*command, "expected")

    directories = [path.parent.name for path in partial_files]
    print(f"{repeated_steps} steps repeated; writes interrupted in {directories}")
    assert 0 < repeated_steps <= 4 * (2 * 8 + 4 * 2)  # Checkpoints are at most four steps apart.
    # After a partly saved checkpoint, a pack's runs resume in separate packs.
    assert_same_run(store, head.directory / "expected", rtol=1e-3, atol=1e-6)
    assert list(store.rglob("*.partial")) == []
    assert len(list((store / "states").iterdir())) == 4


def suspend_during_write(process):
    """Suspend `process` while it writes a file of the store, and return the partial file."""

    def list_open_partial_files():
        paths = (Path(file.path) for file in process.open_files())
        return [p for p in paths if p.suffix == ".partial" and p.parent.name != "_running"]

    while True:
        wait_until(list_open_partial_files)
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        if partial := list_open_partial_files():
            return partial[0]
        process.resume()


def test_ray_job_stop_ends_processes_and_sweep_resumes(head, gate_and_expected):
    gate, expected = gate_and_expected
    submit, entrypoint = ("ray", "job", "submit"), ("./blocking.yaml", "--results=stopped")
    job = head.start(*submit, "--submission-id=stopped", "--", *entrypoint)
    (trial,) = gate.wait_for_trials(1, job)
    driver = json.loads((head.directory / "stopped/_lease.json").read_text())["driver"].split()[1]
    processes = [psutil.Process(int(pid)) for pid in (trial["pid"], driver)]
    head("ray", "job", "stop", "stopped")
    assert "was stopped" in head.finish(job).stdout
    assert_all_exit(processes)
    head("iclsweep", "status", "stopped", "--watch", status=1)
    gate.release()
    head(*submit, "--", *entrypoint)
    assert_same_run(head.directory / "stopped", expected)


def test_suspended_driver_writes_nothing_after_losing_lease(head, gate_and_expected):
    gate, expected = gate_and_expected
    store = head.directory / "suspended"
    command = "iclsweep", "run", "blocking.yaml", "--results=suspended"
    suspended = head.start(*command)
    gate.wait_for_trials(1, suspended)
    suspended.send_signal(signal.SIGSTOP)
    gate.release()
    head(*command)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()}
    suspended.send_signal(signal.SIGCONT)
    assert "_lease.json" in head.finish(suspended, 1).stderr
    assert {p: p.stat().st_mtime_ns for p in store.rglob("*") if p.is_file()} == before
    assert_same_run(store, expected)


def test_trials_retry_writes_during_s3_outage(head, gate_and_expected, s3, tmp_path):
    gate, expected = gate_and_expected
    command = "iclsweep", "run", "blocking.yaml", "--results=s3://bucket/outage"
    run = head.start(*command, **s3.variables)
    gate.wait_for_trials(1, run)
    s3.kill()
    gate.release()
    next(line for line in run.stderr if "Retrying for up to" in line and "pid=" in line)
    s3.start()
    assert "was interrupted" not in head.finish(run).stderr
    assert_same_run(s3.download("outage", tmp_path / "copy"), expected)


def test_late_node_without_store_access_aborts_sweep(head):
    gate = TrialGate(head)
    head.write_grid("late.yaml", BLOCKING_GRID + "resources: {pack: 1}")
    (head.directory / "local").mkdir()
    with head.run_worker():
        run = head.start("iclsweep", "run", "late.yaml", "--results=local/store")
        gate.wait_for_trials(1, run)
        with head.run_worker(prefix=build_private_mount_prefix(head.directory / "local")):
            assert "does not share the directory" in head.finish(run, 1).stderr
    assert pd.read_parquet(head.directory / "local/store/failures").empty


GPU_FRACTION_SCRIPT = """
import ray
ray.init()
groups = [ray.util.placement_group([{"CPU": 0.1, "GPU": 0.15}]) for _ in range(53)]
ready = [group.ready() for group in groups]
ray.wait(ready, num_returns=48)
print(len(ray.wait(ready, num_returns=53, timeout=3)[0]))
"""


def test_plan_matches_ray_placement_of_gpu_fractions(head):
    head.write_grid("eight.yaml", SMALL_GRID + "resources: {gpu: 0.15}")
    plan = json.loads(head("iclsweep", "plan", "eight.yaml", "--gpus=8", "--json").stdout)
    with head.run_worker(cpus=6, gpus="01234567"):
        stdout = head(sys.executable, "-c", GPU_FRACTION_SCRIPT).stdout
    assert int(stdout) == plan["trials_at_a_time"] == 48


def test_quickstart_job_runs_with_checkout_as_working_dir(tmp_path):
    """It uses one node, since two on one machine would unpack the upload to the same path."""
    with Cluster(tmp_path).run_head(cpus=2) as head:
        submit = f"cd {ROOT} && ray job submit --working-dir . grids/quickstart.yaml"
        assert f"Store: {head.directory}/results/quickstart" in head("sh", "-c", submit).stdout
        (copy,) = head.temp_directory.glob("session_2*/*/working_dir_files/*/pyproject.toml")
        assert not (copy.parent / ".venv").exists()
        assert list(copy.parent.glob("results/**/*.safetensors")) == []
    assert (head.directory / "results/quickstart/report.html").exists()


FULL_DISK_SCRIPT = """
head -c 7300K /dev/zero > disk/filler
iclsweep run grid.yaml --results disk/store; echo "exit $?"
iclsweep status disk/store
rm disk/filler
iclsweep run grid.yaml --results disk/store && cp -r disk/store copy
"""


def test_sweep_aborts_on_full_disk_and_resumes(shell, sweep, tmp_path):
    sweep(
        SMALL_GRID.replace("m: 4", "m: 64, n: 4").replace("20", "[5, 20]") + "resources: {pack: 2}"
    )
    (tmp_path / "disk").mkdir()
    prefix = build_private_mount_prefix(tmp_path / "disk", "8m")
    result = shell(*prefix, "sh", "-c", FULL_DISK_SCRIPT)
    assert "exit 1\n" in result.stdout
    assert "0 diverged, 0 failed" in result.stdout.splitlines()[1]
    assert "): cannot write to" in result.stderr  # A trial's error, prefixed by its node.
    assert "No space left" in result.stderr
    assert "Traceback" not in result.stderr
    assert_same_run(tmp_path / "copy", tmp_path / "store")


GREEDY_PLUG_IN = """
import sys, time, torch
from trainables.tasks.normal_means import NormalMeans

class Greedy(NormalMeans):
    def loss(self, outputs, labels):
        is_trial = sys.argv[0].endswith("default_worker.py")  # The driver checks the task.
        is_training = outputs.requires_grad and outputs.ndim == 4  # A fingerprint has no run axis.
        if is_trial and is_training and len(outputs) > 1:
            allocation = torch.ones(10**9)
            time.sleep(60)
        return super().loss(outputs, labels)
"""


def test_pack_is_halved_after_ray_out_of_memory_kill(shell, write_grid):
    memory = psutil.virtual_memory()
    if memory.available < 8e9:
        pytest.skip("needs 8 GB of free memory")
    write_grid(GREEDY_PLUG_IN, "greedy.py")
    grid = write_grid(
        SMALL_GRID.replace("normal_means", "'greedy:Greedy'") + "resources: {pack: 2}"
    )
    limit = {"RAY_memory_usage_threshold": str(1 - (memory.available - 4e9) / memory.total)}
    assert "Retrying with pack=1" in shell("iclsweep", "run", grid, **limit).stderr


def test_sigterm_stops_embedded_ray_during_startup_and_training(shell, write_grid):
    TrialGate(shell)
    for phrase in ("steps to train", "Starting"):
        run = shell.start("iclsweep", "run", write_grid(BLOCKING_GRID))
        next(line for line in run.stderr if phrase in line)
        processes = wait_until(lambda: list_descendants(run)[1:], run)  # noqa: B023
        run.terminate()
        assert "Traceback" not in shell.finish(run, 1).stderr
        assert_all_exit(processes)
