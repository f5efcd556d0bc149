"""Ray's workers run the driver's plug-ins, or refuse the sweep."""

import sys

import pytest

from tests.support.grids import SMALL_GRID
from tests.support.tables import read_metrics

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SCALED_PLUG_IN = """
from trainables.estimators.zero import Zero
from trainables.tasks.normal_means import NormalMeans

SCALE = 1

class Task(NormalMeans):
    def draw_functions(self, keys):
        return SCALE * super().draw_functions(keys)

class Slow(Zero):
    def is_slow(self, problem):
        return True
"""
CHANGED_GLOBAL_SCRIPT = """
import pathlib
import pytest, scaled
from orchestrator.commands.run import run_sweep
from orchestrator.errors import SweepError
from orchestrator.grid.expansion import read_grid
from orchestrator.store.layout import locate_store

scaled.SCALE = 3
for baseline, directory in (("zero", "weights"), ("scaled:Slow", "baselines")):
    grid = read_grid("grid.yaml", [f"evaluate.baselines={baseline}"])
    with pytest.raises(SweepError, match="driver and a worker, in scaled.SCALE"):
        run_sweep(grid, locate_store(f"no-{directory}"))
    assert not list(pathlib.Path(f"no-{directory}").glob(f"{directory}/*"))
scaled.SCALE = 1
grid, path = read_grid("grid.yaml"), pathlib.Path("scaled.py")
path.write_text(path.read_text().replace("SCALE = 1", "SCALE = 5"))
assert run_sweep(grid, locate_store("edited"))
"""


def test_workers_refuse_changed_global_and_ignore_edit_during_start(
    shell, sweep, write_grid, tmp_path
):
    write_grid(SCALED_PLUG_IN, "scaled.py")
    sweep(SMALL_GRID.replace("normal_means", "'scaled:Task'"), store="expected")
    shell(sys.executable, "-c", CHANGED_GLOBAL_SCRIPT)
    actual, expected = (read_metrics(tmp_path / name) for name in ("edited", "expected"))
    assert sorted(actual.risk) == pytest.approx(sorted(expected.risk), rel=1e-4)
