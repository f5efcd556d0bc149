"""`iclsweep run` on an embedded Ray cluster."""

import ipaddress
import json
import os
import re
import signal
import socketserver
import sys
import threading
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import torch

from orchestrator.cluster import fork_server
from tests.support.grids import SMALL_GRID
from tests.support.processes import assert_all_exit, find_free_ports, list_descendants
from tests.support.tables import assert_same_run, read_metrics
from tests.support.trial_gate import BLOCKING_GRID, TrialGate

pytestmark = pytest.mark.ray

UNUSABLE_GPU = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")


@pytest.fixture
def proxy():
    """A mock HTTP proxy that records Ray's outbound requests."""
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}"
        yield {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}, requests
        server.shutdown()


def is_loopback(address):
    ip = ipaddress.ip_address(address)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_run_uses_only_loopback_and_leaves_no_processes(shell, write_grid, proxy, tmp_path):
    variables, requests = proxy
    run = shell.start("iclsweep", "run", write_grid(), "--results", "~/out", **variables)
    addresses, descendants = set(), set()
    while run.poll() is None:
        descendants |= set(list_descendants(run))
        for process in descendants:
            with suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    if connection.status != psutil.CONN_CLOSE:  # Bound only to test a port.
                        addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
        time.sleep(0.5)
    assert "k*" in shell.finish(run).stdout
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert requests == []
    assert_all_exit(descendants)

    store = tmp_path / "home/out"
    assert len(read_metrics(store)) == 12
    suffixes = {path.suffix for path in store.rglob("*") if path.is_file()}
    assert suffixes == {"", ".json", ".parquet", ".safetensors", ".html", ".pdf", ".png"}
    manifest = json.loads((store / "sweeps/000001.json").read_text())
    assert manifest["grid"] == SMALL_GRID
    assert manifest["versions"]["torch"]


@pytest.mark.parametrize(
    "signals",
    [
        [(signal.SIGINT, 1), (signal.SIGKILL, -9)],
        pytest.param([(signal.SIGUSR1, 1), (signal.SIGTERM, 1)], marks=pytest.mark.slow),
    ],
)
def test_run_resumes_exactly_after_signals(shell, sweep, tmp_path, signals):
    grid, command = BLOCKING_GRID + "resources: {pack: 2}", ("iclsweep", "run", "grid.yaml")
    TrialGate(shell).release()
    sweep(grid, store="expected")
    for signal_number, status in signals:
        gate, run = TrialGate(shell), shell.start(*command)
        gate.wait_for_trials(1, run)
        descendants = list_descendants(run)
        for process in descendants if signal_number != signal.SIGKILL else ():
            with suppress(ProcessLookupError):
                # A terminal signals the process group, and a scheduler every process of the job.
                is_in_group = os.getpgid(process.pid) == os.getpgid(run.pid)
                if is_in_group or signal_number != signal.SIGINT:
                    os.kill(process.pid, signal_number)
        run.send_signal(signal_number)
        assert "Traceback" not in shell.finish(run, status).stderr
        assert_all_exit(descendants)
        assert (tmp_path / "results/grid/_lease.json").exists() == (status == -9)
    assert json.loads(shell("iclsweep", "status", "results/grid", "--json").stdout)["pending"] >= 2

    gate.release()
    shell(*command)
    assert_same_run(tmp_path / "results/grid", tmp_path / "expected")


def test_trials_are_forked_and_resume_without_the_fork_server(shell, write_grid, tmp_path):
    gate = TrialGate(shell)
    run = shell.start("iclsweep", "run", write_grid(BLOCKING_GRID + "resources: {pack: 100}"))
    gate.wait_for_trials(1, run)
    (server,) = (p for p in list_descendants(run) if fork_server.__name__ in p.cmdline())
    trials = server.children()
    assert trials
    server.kill()
    assert_all_exit(trials)
    gate.release()
    assert "was interrupted and will resume" in shell.finish(run).stderr


@needs_no_gpu
def test_run_rejects_gpu_fraction_if_torch_cannot_use_the_gpu(shell, write_grid):
    grid = write_grid(SMALL_GRID + "resources: {gpu: 0.25}")
    stderr = shell("iclsweep", "run", grid, status=2, **UNUSABLE_GPU).stderr
    assert "has a GPU that torch cannot use" in stderr
    assert "resources.gpu is 0.25, but there is no GPU" in stderr
    assert "Traceback" not in stderr


DATA_PLUG_IN = """
import pathlib
from trainables.tasks.normal_means import NormalMeans

class Task(NormalMeans):
    def during(self, step):
        from . import generated

        assert pathlib.Path(__file__).parents[1].joinpath("data.txt").read_text() == generated.TEXT
        assert pathlib.Path("trainables.py").exists()
        return self
"""


@needs_no_gpu
def test_run_works_on_awkward_host(shell, tmp_path):
    """One start of Ray covers many independent faults, each of which used to stop a sweep."""
    files = {
        "trainables.py": "raise ImportError('an unrelated module')",
        "run": '"$@"; exit $?',  # With the link `uv` to sh, Ray sees `uv run` as a parent process.
        "grids/raventós.yaml": SMALL_GRID.replace("normal_means", "'package.task:Task'"),
        "grids/data.txt": "data",
        "grids/package/__init__.py": "",
        "grids/package/.gitignore": "*",
        "grids/package/task.py": DATA_PLUG_IN,
        "grids/package/generated.py": "TEXT = 'data'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "uv").symlink_to("/bin/sh")
    (environment := tmp_path / "My Projects (old)").symlink_to(sys.prefix)
    (temp_directory := tmp_path / ("t" * 60)).mkdir()
    variables = UNUSABLE_GPU | {
        "TMPDIR": str(temp_directory),
        "RAY_ADDRESS": f"http://127.0.0.1:{find_free_ports(1)[0]}",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "FORCE_COLOR": "1",
    }
    affinity = "taskset", "-c", min(os.sched_getaffinity(0))
    iclsweep = environment / "bin/python", environment / "bin/iclsweep"
    result = shell("./uv", "run", *affinity, *iclsweep, "run", "grids/raventós.yaml", **variables)
    assert "Training on 1 CPU core with the numba backend" in result.stderr
    assert re.search(r"The trials took [\d:]+, and training steps used [\d.]+ core", result.stderr)
    assert "has a GPU that torch cannot use" in result.stderr
    assert "`gpu: auto` selects the CPUs" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Cells: 2 done" in result.stdout
    assert (tmp_path / "results/raventós/report.html").exists()


NOTEBOOK_SCRIPT = """
import builtins, logging, os, pathlib, random, re, signal, sys
from concurrent.futures import ThreadPoolExecutor
import orchestrator, psutil, torch
from orchestrator.commands.isolation import isolate_from_caller
from trainables.tasks.normal_means import NormalMeans

SCALE = 2

class Task(NormalMeans):
    def draw_functions(self, keys):
        return SCALE * super().draw_functions(keys)

def read_process_state():
    caught = re.search("SigCgt:(.*)", pathlib.Path("/proc/self/status").read_text())[1]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    hooks = sys.excepthook, builtins.print, logging.getLogRecordFactory()
    generators = hash(random.getstate()), hash(torch.get_rng_state().numpy().tobytes())
    process = dict(os.environ), list(sys.path), psutil.Process().children()
    return int(caught, 16) & 0x7FFFFFFF, handlers, hooks, generators, process

signal.signal(signal.SIGTERM, lambda *_: print("handled"))
before = read_process_state()
with ThreadPoolExecutor(1) as thread:
    thread.submit(orchestrator.run, "grid.yaml", "store").result()
assert read_process_state() == before, (read_process_state(), before)

with isolate_from_caller():
    import ray
    from orchestrator.cluster.connection import connect_cluster
with isolate_from_caller(), connect_cluster():
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert not pathlib.Path(ray.get_runtime_context().get_temp_dir()).parent.stat().st_mode & 0o077
assert read_process_state() == before, (read_process_state(), before)
signal.raise_signal(signal.SIGTERM)
"""


def test_ray_starts_twice_and_from_thread_and_restores_process_state(shell, write_grid, tmp_path):
    write_grid(SMALL_GRID.replace("normal_means", "'__main__:Task'").replace("[2, 4]", "2"))
    assert shell(sys.executable, "-c", NOTEBOOK_SCRIPT).stdout.endswith("\nhandled\n")
    assert len(read_metrics(tmp_path / "store")) == 6


BROKEN_PLUG_IN = """
from trainables.tasks.normal_means import NormalMeans

class Broken(NormalMeans):
    def read(self, *arguments):
        raise RuntimeError("injected " + "error")
"""


@pytest.mark.slow
def test_run_aborts_with_one_traceback_when_task_always_raises(shell, write_grid, tmp_path):
    write_grid(BROKEN_PLUG_IN, "broken.py")
    grid = write_grid(
        SMALL_GRID.replace("normal_means", "'broken:Broken'") + "resources: {pack: 1}"
    )
    failed = shell("iclsweep", "run", grid, "--set", f"seed={list(range(100))}", status=1)
    assert (failed.stdout + failed.stderr).count("injected error") == 1
    assert "in read" in failed.stderr
    assert 0 < len(pd.read_parquet(tmp_path / "results/grid/failures")) < 200


LATE_SIGNAL_PLUG_IN = """
import atexit, signal, time
import ray
from trainables.tasks.normal_means import NormalMeans

class Late(NormalMeans):
    def during(self, step):
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            atexit.register(signal.raise_signal, signal.SIGTERM)
            time.sleep(0.1)  # The long trial keeps the driver alive to log the short one's output.
        return self
"""


@pytest.mark.slow
def test_finished_trial_logs_nothing_on_late_second_sigterm(shell, write_grid):
    write_grid(LATE_SIGNAL_PLUG_IN, "late.py")
    grid = write_grid(
        "cells: {task: 'late:Late', k: 2, l: 1, h: 1, n: 4}\n"
        "variants: [{m: 4, epochs: 2}, {m: 8, epochs: 50}]"
    )
    finished = shell("iclsweep", "run", grid)
    assert "pid=" not in finished.stdout + finished.stderr
