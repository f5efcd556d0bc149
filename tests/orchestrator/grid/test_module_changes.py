"""A change of a plug-in in memory or on disk is used by every process, or is refused."""

import importlib
import sys

import pytest

from orchestrator.cluster.shipping import DriverEnvironment
from orchestrator.errors import UsageError
from orchestrator.execution.messages import read_pack_spec, write_pack_spec
from orchestrator.grid.expansion import read_grid
from orchestrator.planning.plan import RunSegment
from orchestrator.planning.versions import generate_probes, pin_versions
from orchestrator.store.fingerprints import FingerprintIndex
from orchestrator.store.layout import create_store, locate_store
from orchestrator.store.lease import acquire_lease
from trainables.checks.fingerprint_cache import FingerprintCache, PlugInMismatchError

MODULE = """
import os, time
import {name}_options as options
from torch import nn
from trainables.models.module import ModuleModel
from trainables.tasks.normal_means import NormalMeans

STARTED_AT = time.perf_counter()
options.REGISTRY.append("task")

class Task(NormalMeans):
    def draw_functions(self, keys):
        return options.SCALE * int(os.environ.get("GAIN", 1)) * super().draw_functions(keys)

class Net(ModuleModel):
    def build(self, layout):
        return nn.Sequential(nn.Linear(layout.inputs, layout.outputs), nn.ELU(options.SCALE))
"""


class PlugIn:
    def __init__(self, directory):
        self.name = directory.name  # No other test has imported it.
        self.options_name = f"{self.name}_options"
        self.path, self.grid_path = directory / f"{self.options_name}.py", directory / "grid.yaml"
        (directory / f"{self.name}.py").write_text(MODULE.format(name=self.name))
        self.grid_path.write_text(f"cells: {{task: '{self.name}:Task', n: 4}}")
        self.write_scale(1)

    def write_scale(self, scale):
        self.path.write_text(f"SCALE = {scale}\nREGISTRY = []")

    def read_scale(self):
        task = read_grid(self.grid_path).requests[0].cell.task
        return sys.modules[type(task).__module__].options.SCALE


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (plug_in := PlugIn(tmp_path))
    for name in (plug_in.name, plug_in.options_name):
        sys.modules.pop(name, None)


def test_change_of_module_whose_file_is_new_is_refused_until_reload(plug_in):
    options = importlib.import_module(plug_in.options_name)
    options.SCALE = 3
    with pytest.raises(UsageError, match=r"discard what is in memory: \w+\.SCALE\. "):
        plug_in.read_scale()
    assert sys.modules[plug_in.options_name] is options
    importlib.reload(options)
    assert plug_in.read_scale() == 1


def test_change_is_used_and_is_not_discarded_by_later_edit(plug_in):
    assert plug_in.read_scale() == 1
    sys.modules[plug_in.options_name].SCALE = 3
    assert plug_in.read_scale() == 3
    plug_in.write_scale(20)
    with pytest.raises(UsageError, match=r"discard what is in memory: \w+\.SCALE\. "):
        plug_in.read_scale()
    for name in (plug_in.options_name, plug_in.name):
        importlib.reload(sys.modules[name])
    assert plug_in.read_scale() == 20


def test_change_of_module_that_was_imported_again_is_refused(plug_in):
    plug_in.read_scale()
    options = sys.modules[plug_in.options_name]
    plug_in.write_scale(20)
    assert plug_in.read_scale() == 20
    options.SCALE = 3
    with pytest.raises(UsageError, match="SCALE was changed in a copy"):
        plug_in.read_scale()


def test_workers_receive_source_from_before_edit_during_start(plug_in):
    grid = read_grid(plug_in.grid_path)
    plug_in.write_scale(20)
    (directory,) = DriverEnvironment(grid.source.data, is_embedded=True).directories
    assert directory.sources[directory.module_paths[plug_in.options_name]].startswith(
        b"SCALE = 1\n"
    )


def test_trial_refuses_code_or_outputs_that_differ_from_drivers(plug_in, tmp_path, monkeypatch):
    grid, store = read_grid(plug_in.grid_path), locate_store(tmp_path / "store")
    expectations = grid.fingerprints.build_expectations(generate_probes(grid.requests))
    create_store(store)

    def send_pack():
        with acquire_lease(store) as leased:
            write_pack_spec(leased, 0, [RunSegment(grid.requests, 0)], expectations)
            return read_pack_spec(leased, 0, FingerprintCache())

    assert send_pack()[0].requests == grid.requests
    monkeypatch.setenv("GAIN", "2")
    with pytest.raises(PlugInMismatchError, match="computes other values on a worker"):
        send_pack()
    sys.modules[plug_in.options_name].SCALE = 3
    with pytest.raises(PlugInMismatchError, match=r"driver and a worker, in \w+\.SCALE"):
        send_pack()


def test_change_of_module_model_that_was_built_is_refused(plug_in, tmp_path):
    def pin_grid():
        grid = read_grid(plug_in.grid_path, [f"model={plug_in.name}:Net"])
        return pin_versions(grid, FingerprintIndex(locate_store(tmp_path / "store")))

    pin_grid()
    sys.modules[plug_in.options_name].SCALE = 3
    with pytest.raises(UsageError, match="SCALE changed in memory after"):
        pin_grid()
    for name in (plug_in.options_name, plug_in.name):
        importlib.reload(sys.modules[name])
    assert pin_grid().requests[0].cell.model.full_version == "1"
