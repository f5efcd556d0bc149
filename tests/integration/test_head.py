"""Sweeps on the head that `make head` starts. The tests share one, since it is slow to start."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from urllib.parse import urlencode, urlsplit
from urllib.request import urlopen

import pandas as pd
import pytest

from tests.support.browser import open_monitored_page
from tests.support.clusters import Cluster
from tests.support.environments import ROOT
from tests.support.grids import SMALL_GRID
from tests.support.processes import (
    build_private_mount_prefix,
    find_free_ports,
    require_program,
    wait_until,
)
from tests.support.tables import read_metrics
from tests.support.trial_gate import BLOCKING_GRID, BLOCKING_TASK, LOGICAL_GPU_GRID, TrialGate

pytestmark = pytest.mark.ray

DASHBOARDS = ROOT / "dashboards"
OPTIONAL_ENDPOINTS = {"/api/grafana_health", "/api/prometheus_health", "/api/v0/platform_events"}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("project"))
    cluster.environment["RAY_metrics_report_interval_ms"] = "3000"
    with cluster.run_head(cpus=2):
        yield cluster


def test_head_requires_token(head):
    with socket.create_connection(("127.0.0.1", head.dashboard_port)) as connection:
        connection.sendall(b"GET /api/jobs/ HTTP/1.0\r\n\r\n")
        assert b" 401 " in connection.recv(100)


@pytest.fixture
def prometheus(head, tmp_path):
    """Yield a query function. The shipped config gets the test head's address and token path."""
    config = (DASHBOARDS / "prometheus/prometheus.yml").read_text()
    config = config.replace("head:8265", f"127.0.0.1:{head.dashboard_port}").replace("10s", "2s")
    config = config.replace("/run/secrets/ray_token", str(head.token_file))
    (tmp_path / "prometheus.yml").write_text(config)
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"
    command = require_program("prometheus"), *options, f"--web.listen-address={address}"

    def query(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        try:
            with urlopen(url) as response:
                return json.load(response)["data"]["result"]
        except OSError:
            assert server.poll() is None
            return []

    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            yield query
        finally:
            server.kill()


@pytest.fixture(scope="class")
def job(head):
    """A grid submitted as a job, blocked with half of its cells done."""
    gate = TrialGate(head, "grids")
    head.write_grid("grids/job.yaml", BLOCKING_GRID + "resources: {pack: 1}")
    job = head.start("ray", "job", "submit", "--submission-id=blocked", "grids/job.yaml")
    job.gate, job.store = gate, head.directory / "results/job"
    try:
        gate.wait_for_trials(2, job)
        wait_until(lambda: len(read_metrics(job.store)) == 12, job)
        yield job
    finally:
        gate.release()
        job.wait(400)


class TestRunningJob:
    def test_grafana_panels_all_have_data(self, job, prometheus):
        panels = json.loads((DASHBOARDS / "grafana/dashboards/iclsweep.json").read_text())["panels"]
        queries = [t["expr"].replace("$sweep", "job") for p in panels for t in p["targets"]]
        assert len(queries) > 10
        for query in queries:
            wait_until(lambda: prometheus(query), job, timeout=90)  # noqa: B023
        wait_until(lambda: prometheus('ray_iclsweep_cells{status="done"} == 2'), job)
        wait_until(lambda: prometheus("ray_iclsweep_model_steps_per_second > 0"), job)
        (risk,) = prometheus('ray_iclsweep_risk{distribution="prior"}')
        assert risk["metric"]["shape"] == f"{BLOCKING_TASK} m4 l1 h1"
        stored = read_metrics(job.store).query("estimator == 'model' and distribution == 'prior'")
        assert float(risk["value"][1]) == pytest.approx(stored.risk.mean())

    def test_ray_dashboard_shows_log_and_trial_names(self, head, job, tmp_path):
        url, failed_urls = f"http://127.0.0.1:{head.dashboard_port}", []
        with open_monitored_page() as (page, errors):
            token = {"name": "ray-authentication-token", "value": head.token_file.read_text()}
            page.context.add_cookies([token | {"url": url}])
            page.on("response", lambda response: response.ok or failed_urls.append(response.url))
            page.set_default_timeout(120_000)
            page.set_viewport_size({"width": 1600, "height": 1200})
            page.goto(f"{url}/#/jobs/blocked")
            page.get_by_text(f"Starting {BLOCKING_TASK} m4 l1 h1 k4").wait_for()
            page.screenshot(path=tmp_path / "job.png")
            page.goto(f"{url}/#/actors")
            for k in (2, 4):
                page.get_by_role("cell", name=f"{BLOCKING_TASK} m4 l1 h1 k{k}").first.wait_for()
            page.screenshot(path=tmp_path / "actors.png")
        # The dashboard requests its optional endpoints to detect which are configured.
        assert {urlsplit(address).path for address in failed_urls} <= OPTIONAL_ENDPOINTS
        assert [text for text in errors if "the server responded with" not in text] == []

    def test_second_sweep_on_same_store_is_rejected(self, head, job):
        stderr = head("iclsweep", "run", "grids/job.yaml", status=1).stderr
        assert "is in use by another sweep (process" in stderr

    def test_status_watch_tracks_job_until_it_finishes(self, head, job):
        watcher = head.start("iclsweep", "status", job.store, "--watch")
        line = next(line for line in watcher.stdout if "model-steps/s, about" in line)
        assert line.startswith("Cells: 2 done, 2 pending")
        job.gate.release()
        while job.poll() is None:
            assert len(read_metrics(job.store)) in (12, 18, 24)
            pd.read_parquet(job.store / "transitions")
            time.sleep(0.3)
        log = head.finish(job).stdout
        assert "k*" in log
        assert f"Report: {job.store}/report.html" in log
        assert head.finish(watcher).stdout.endswith("4 done, 0 pending, 0 diverged, 0 failed\n")


def test_working_dir_job_uploads_no_store_and_writes_to_project(head, sweep, tmp_path):
    head.write_grid("upload/copied.yaml", SMALL_GRID)
    sweep()
    (tmp_path / "store").rename(head.directory / "upload/earlier")
    stdout = head("ray", "job", "submit", "--working-dir", "upload", "./copied.yaml").stdout
    assert str(head.directory / "results/copied") in stdout.replace("\n", "")
    assert len(read_metrics(head.directory / "results/copied")) == 12
    uploaded = {p.suffix for p in head.temp_directory.glob("session_2*/*/working_dir_files/**/*")}
    assert ".yaml" in uploaded
    assert not uploaded & {".parquet", ".safetensors"}


def test_workers_use_driver_s3_credentials_without_logging_them(head, s3, tmp_path):
    head.write_grid("remote.yaml", SMALL_GRID)
    result = head("iclsweep", "run", "remote.yaml", "--results", "s3://bucket/ray", **s3.variables)
    copy = s3.download("ray", tmp_path / "copy")
    assert len(read_metrics(copy)) == 12
    assert s3.secret not in result.stdout + result.stderr
    written = [
        path for root in (head.temp_directory, copy) for path in root.rglob("*") if path.is_file()
    ]
    assert any(path.name == "runtime_env_agent.log" for path in written)
    assert [path for path in written if s3.secret.encode() in path.read_bytes()] == []


PLUG_IN_SOURCE = """
import pathlib, sys
import torch
from sibling import HIDDEN
from trainables.estimators.base import Estimator
from trainables.models.module import ModuleModel

class Pointwise(ModuleModel):
    def build(self, layout):
        print("model output on stdout")
        layers = torch.nn.Linear(layout.inputs, HIDDEN), torch.nn.Linear(HIDDEN, layout.outputs)
        return torch.nn.Sequential(*layers)

class Zero(Estimator):
    def is_slow(self, problem):
        return True

    def predict(self, problem, prompts, lengths):
        print("estimator output on stdout")
        if sys.argv[0].endswith("default_worker.py"):  # The driver calls it to check it.
            with (pathlib.Path.home() / "calls").open("a") as calls:
                calls.write(f"{len(prompts.tokens)}\\n")
        return torch.zeros(len(prompts.tokens), len(lengths), 1)
"""


def test_workers_import_plug_ins_and_compute_slow_baseline_once(head):
    cells = "{task: linear_regression, d: 2, model: 'parts:Pointwise', k: [2, 4], epochs: [1, 2]}"
    evaluate = "{baselines: ['parts:Zero'], distributions: prior, samples: 300}"
    head.write_grid("custom/custom.yaml", f"cells: {cells}\nevaluate: {evaluate}")
    (head.directory / "custom/parts.py").write_text(PLUG_IN_SOURCE)
    (head.directory / "custom/sibling.py").write_text("HIDDEN = 3")
    stdout = head("iclsweep", "baselines", "custom/custom.yaml", "--json").stdout
    assert len(json.loads(stdout)) == 10
    head("iclsweep", "run", "custom/custom.yaml")
    calls = sorted((head.directory / "home/calls").read_text().split())
    assert calls[:3] == ["128", "128", "44"]
    assert set(calls[3:]) == {"8"}  # The workers' fingerprints.
    metrics = read_metrics(head.directory / "results/custom")
    assert set(metrics.estimator) == {"model", "parts:Zero"}
    assert set(zip(metrics.model, metrics.n_parameters, strict=True)) == {("parts:Pointwise", 13)}


CALLER_SCRIPT = """
import logging, os, pathlib, signal, sys, time
import pytest, ray
from orchestrator.cluster import pool
from orchestrator.commands.run import run_sweep
from orchestrator.errors import SweepError
from orchestrator.grid.expansion import read_grid
from orchestrator.store.layout import locate_store

class InterruptOnWarning(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("Waiting"):
            print(record.getMessage())
            signal.raise_signal(signal.SIGINT)

ray.init()
environment = dict(os.environ)
ray.get((reservation := ray.util.placement_group([{"CPU": 2}])).ready())
logging.getLogger("orchestrator.cluster").addHandler(InterruptOnWarning())
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(pool, "STALL_SECONDS", 0)
    assert not run_sweep(read_grid("caller/grid.yaml"), locate_store("caller/store"))
ray.util.remove_placement_group(reservation)
while any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()):
    time.sleep(0.1)

with pytest.raises(SweepError) as error:
    run_sweep(read_grid("caller/grid.yaml"), locate_store("caller/store"))
print(error.value)
assert ray.is_initialized() and os.environ == environment
"""
DRIVER_ONLY_PLUG_IN = """
import ray
from trainables.tasks.normal_means import NormalMeans

if ray.get_runtime_context().get_actor_id():
    import absent_library

class Task(NormalMeans):
    pass
"""


def test_callers_connection_is_reused_and_stalls_and_import_errors_are_explained(head):
    grid = SMALL_GRID.replace("normal_means", "'driver_only:Task'").replace("[2, 4]", "2")
    head.write_grid("caller/grid.yaml", grid)
    (head.directory / "caller/driver_only.py").write_text(DRIVER_ONLY_PLUG_IN)
    result = head(sys.executable, "-c", CALLER_SCRIPT)
    assert "k2 to start, which needs 1 CPU and 0 GPU. The cluster has 0 of 2 CPUs" in result.stdout
    assert (result.stdout + result.stderr).count("No module named 'absent_library'") == 1
    assert "will resume" not in result.stderr


@pytest.mark.slow
def test_trials_share_gpus_across_workers_and_retry_first_after_kill(head):
    """The workers cannot access the directory of the grid, its plug-in and its data."""
    gate = TrialGate(head, "private")
    (head.directory / "private/.env").write_text("secret")
    (head.directory / "private/data.txt").write_text("data")
    with (head.directory / "private/logical_gpu_task.py").open("a") as plug_in:
        plug_in.write("open(os.path.join(os.path.dirname(__file__), 'data.txt')).close()")
    grid = (
        LOGICAL_GPU_GRID.replace("[2, 4]", str([*range(1, 9)])) + "resources: {gpu: 0.4, pack: 1}"
    )
    head.write_grid("private/fractions.yaml", grid)
    run = "iclsweep", "run", "private/fractions.yaml"
    prefix = build_private_mount_prefix(head.directory / "private")
    with head.run_worker(cpus=2, gpus=["4", "5"], prefix=prefix) as first:
        stdout = head("iclsweep", "doctor", "--results", "private/out", status=1).stdout
        assert "FAIL  cluster    node" in stdout
        assert "does not share the store" in stdout
        stderr = head(*run, "--results", "private/out", "--set=resources.gpu=0", status=2).stderr
        assert "does not share the directory" in stderr
        assert "s3://" in stderr

        sweep = head.start(*run)
        gate.wait_for_trials(4, sweep)
        with head.run_worker(gpus=["7"], gpu_gib=8, prefix=prefix) as late:
            trials = gate.wait_for_trials(6, sweep)
            assert {trial["gpu_fraction"] for trial in trials} == {0.4}
            assert all(trial["gpu_ids"] == [trial["visible_devices"]] for trial in trials)
            trial_counts = Counter((trial["node"], trial["visible_devices"]) for trial in trials)
            assert trial_counts == {(first.id, "4"): 2, (first.id, "5"): 2, (late.id, "7"): 2}

            os.kill(trials[0]["pid"], signal.SIGKILL)
            (retried,) = (trial for trial in gate.wait_for_trials(7, sweep) if trial not in trials)
            assert retried["title"] == trials[0]["title"]  # It precedes the two queued packs.
            assert len({trial["title"] for trial in trials}) == 6
            gate.release()
            log = head.finish(sweep).stderr
    assert "Training on 2 GPUs (Mock, 16 GiB)" in log
    assert "Trials: 8, up to 4 at a time" in log
    assert "The cluster now has 3 GPUs (8 to 16 GiB). Trials waiting: 4." in log
    assert list(head.temp_directory.rglob("data.txt"))
    assert not list(head.temp_directory.rglob(".env"))
    assert log.count("was interrupted and will resume: its process") == 1
    assert len(read_metrics(head.directory / "results/fractions")) == 8 * 2 * 6
