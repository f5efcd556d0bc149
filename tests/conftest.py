import os
import textwrap
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import settings

from orchestrator.commands.run import run_sweep
from orchestrator.grid.expansion import read_grid
from orchestrator.store import layout
from tests.support.grids import SMALL_GRID
from tests.support.in_process_executor import InProcessExecutor
from tests.support.s3_server import S3Server
from tests.support.shell import Shell

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the throughput measurements and kernel choices of tests out of the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def write_grid(tmp_path):
    def write_file(text=SMALL_GRID, name="grid.yaml"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text))
        return str(path)

    return write_file


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch, server.serve(patch):
        yield server


@pytest.fixture
def sweep(tmp_path, write_grid):
    """Run `iclsweep run` without Ray, and return a plan of the segments that it scheduled."""

    def run_in_process(text=SMALL_GRID, *overrides, store="store", **executor_options):
        executor = InProcessExecutor(**executor_options)
        location = store if "://" in store else tmp_path / store
        grid = read_grid(write_grid(text), overrides)
        # `stop_after` and `on_yield` count steps, so a chunk must not hold several.
        single_steps = mock.patch("trainables.training.pack._CPU_CHUNK_SIZES", [1])
        with single_steps if executor_options else nullcontext():
            run_sweep(grid, layout.locate_store(location), nullcontext(executor))
        return executor.scheduled

    return run_in_process


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Heads listen on fixed ports, so the tests that start Ray run serially on one worker."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))
