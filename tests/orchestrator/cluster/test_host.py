"""The host's limits, and the start of the embedded Ray with a mock node."""

import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from orchestrator.cluster import embedded, host
from orchestrator.commands.plan import estimate_sweep
from orchestrator.errors import SweepError
from orchestrator.grid.expansion import read_grid
from orchestrator.store.layout import locate_store
from tests.support.processes import build_read_only_prefix

MIB = 2**20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 300 * MIB, "job/step/memory.max": "max"}),
        ("0::/outside/the/container", {"memory.max": 300 * MIB}),
        ("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 300 * MIB}),
    ],
)
def test_memory_is_limited_by_any_enclosing_cgroup(tmp_path, monkeypatch, membership, files):
    for name, value in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert host.get_usable_memory_bytes() == 300 * MIB


def test_plan_and_embedded_ray_use_the_slurm_allocation(write_grid, tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "900")
    options = embedded.build_node_options(tmp_path)
    estimate = estimate_sweep(read_grid(write_grid()), locate_store(tmp_path / "store"), None, 0)
    assert options["num_cpus"] == estimate["cpus"] == 1
    assert options["_memory"] + options["object_store_memory"] == 900 * MIB


@pytest.mark.parametrize("directory", ["/tmp/" + "t" * 50, "/tmp/a b", "/absent", "."])
def test_unsuitable_temp_directory_is_not_used(monkeypatch, directory):
    monkeypatch.setenv("TMPDIR", directory)
    monkeypatch.setenv("RAY_TMPDIR", directory)
    assert host.find_temp_parent() == Path("/tmp")


MOCK_NODE = """
import pathlib, sys
with (path := pathlib.Path(__file__).with_name("attempts")).open("a") as attempts:
    attempts.write("x")
if len(path.read_text()) <= {failure_count}:
    raise Exception("The current node timed out during startup.")
print("127.0.0.1:1", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def mock_node(tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_NODE_SCRIPT", script := tmp_path / "node.py")
    return lambda failure_count: script.write_text(MOCK_NODE.format(failure_count=failure_count))


def test_failed_start_is_retried_and_leaves_no_process_or_directory(mock_node):
    mock_node(failure_count=2)
    with embedded.EmbeddedRay() as ray:
        address = ray.wait_for_address()
        (node,) = (p for p in psutil.Process().children() if "node.py" in " ".join(p.cmdline()))
        directory = Path(node.environ()["HOME"]).parent
        assert address == "127.0.0.1:1"
        assert directory.exists()
    assert not node.is_running()
    assert not directory.exists()


def test_repeated_start_failure_gives_one_line_and_retains_the_log(mock_node, monkeypatch):
    mock_node(failure_count=3)
    monkeypatch.setattr(os, "getloadavg", lambda: (37.5, 0.0, 0.0))
    with pytest.raises(SweepError, match="timed out") as error, embedded.EmbeddedRay() as ray:
        ray.wait_for_address()
    (line,) = str(error.value).splitlines()
    assert "load average is 37.5" in line and "--debug" in line
    log_path = Path(line.split()[-1])
    assert log_path.read_text().count("Traceback") == 3
    shutil.rmtree(log_path.parent)


@pytest.mark.parametrize("stage", ["connection", "worker"])
def test_later_start_timeout_gives_load_and_debug_option(stage, monkeypatch):
    from orchestrator.cluster import connection, nodes

    monkeypatch.setattr(os, "getloadavg", lambda: (37.5, 0.0, 0.0))
    monkeypatch.setattr(connection.compat, "init_driver", Mock(side_effect=ConnectionError("late")))
    monkeypatch.setattr(nodes, "list_worker_nodes", lambda: {"id": "name"})
    monkeypatch.setattr(nodes, "run_on_nodes", lambda *_: {})
    values = {"get_node_id": "id", "get_temp_dir": "ray", "get_session_name": "session"}
    context = Mock(**{f"{name}.return_value": value for name, value in values.items()})
    monkeypatch.setattr(nodes.ray, "get_runtime_context", lambda: context)
    with pytest.raises(SweepError, match=r"load average is 37\.5.*--debug"):
        if stage == "connection":
            connection._connect_to_embedded_node("address")
        else:
            nodes.require_workers_start()


KERNEL_SCRIPT = """
import os, torch
from trainables.ops import cpu
from trainables.ops.caches import find_cache_directories
cpu.hash_splitmix64(torch.arange(4))
assert 'NUMBA_CACHE_DIR' not in os.environ
print(*find_cache_directories().values())
"""


def test_kernels_are_cached_with_read_only_installation_and_home(shell, tmp_path):
    for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"):
        shell.environment.pop(name, None)
    prefix = build_read_only_prefix(Path(host.__file__).parents[2], tmp_path / "home")
    stdout = shell(*prefix, sys.executable, "-c", KERNEL_SCRIPT, TMPDIR=str(tmp_path)).stdout
    cache = tmp_path / f"iclsweep-cache-{os.getuid()}"
    assert stdout.split() == [str(cache / "numba"), str(cache / "triton")]
    assert list(cache.glob("numba/*/*.nbc"))
