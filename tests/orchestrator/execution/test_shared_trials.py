"""Packs that share one GPU trial. A mock GPU's trials run on the CPU, without streams."""

import pandas as pd
import pytest

from orchestrator.execution import local_executor, runner
from orchestrator.execution.trial import TrialRunner
from orchestrator.planning.gpu_calibration import GpuProfile
from orchestrator.planning.packing import Hardware
from tests.support.in_process_executor import InProcessExecutor
from tests.support.tables import assert_same_run
from trainables.training.pack import Pack

GRID = """
cells: {task: normal_means, n: 8, k: [2, 4], m: 4, l: [1, 2, 3], h: 1, epochs: [50, 430]}
evaluate: {samples: 16}
"""
SLOW_GPU = Hardware(16, 1, GpuProfile(launch_seconds=1e-3), 16, 16)


@pytest.fixture
def trials(sweep, monkeypatch):
    """Store the results of CPU trials. Later sweeps list their packs' starts and outcomes."""
    sweep(GRID, store="expected")
    history = []

    class CpuTrial(TrialRunner):
        def __init__(self, store, numbers, sweep, device, *options):
            super().__init__(store, numbers, sweep, "cpu", *options)

        def run_packs(self):
            yield from super().run_packs()
            history.append([(r.start_step, r.progress.outcome) for r in self.runners])

    monkeypatch.setattr(local_executor, "TrialRunner", CpuTrial)
    monkeypatch.setattr(InProcessExecutor, "start", lambda *_: SLOW_GPU)
    monkeypatch.setattr(runner, "ASYNCHRONOUS_DEVICES", ("cpu",))
    return history


def intercept_chunks(monkeypatch, callback):
    train_chunk = Pack.train_chunk
    monkeypatch.setattr(Pack, "train_chunk", lambda p, n: callback(p) or train_chunk(p, n))


def test_packs_warm_up_alone_then_alternate_in_one_trial_with_the_same_results(
    trials, sweep, tmp_path, monkeypatch
):
    depths = []
    intercept_chunks(monkeypatch, lambda pack: depths.append(pack.model.l))
    sweep(GRID)
    assert trials == [*3 * [[(0, "paused")]], 3 * [(50, "done")]]
    assert depths[:3] == [3, 2, 1]  # The longest starts first.
    assert sorted(depths[3:6]) == [1, 2, 3]
    assert_same_run(tmp_path / "store", tmp_path / "expected")


def test_eager_pack_does_not_join_the_shared_trial(trials, sweep, monkeypatch):
    def fail_capture(pack):
        pack.captured_chunk.is_eager_fallback = pack.model.l == 2

    intercept_chunks(monkeypatch, fail_capture)
    sweep(GRID)
    assert sorted(len(trial) for trial in trials if trial[0][1] == "done") == [1, 2]


def test_exception_fails_only_its_own_pack(trials, sweep, tmp_path, monkeypatch):
    def raise_error(pack):
        if pack.model.l == 2 and pack.step == 200:
            raise ZeroDivisionError

    intercept_chunks(monkeypatch, raise_error)
    sweep(GRID)
    assert sorted(outcome for _, outcome in trials[-1]) == ["done", "done", "failed"]
    assert len(pd.read_parquet(tmp_path / "store/failures")) == 2


@pytest.mark.parametrize("cause", ["an illegal memory access was encountered", "out of memory"])
def test_device_error_in_a_shared_trial_is_retried_alone(
    trials, sweep, tmp_path, monkeypatch, cause
):
    """Another pack may have caused it."""

    def raise_error(pack):
        if pack.model.l == 2 and pack.step == 200 and len(trials) == 3:
            raise RuntimeError(f"CUDA error: {cause}")

    intercept_chunks(monkeypatch, raise_error)
    sweep(GRID)
    assert trials[4:] == [[(50, "done")]]
    assert_same_run(tmp_path / "store", tmp_path / "expected")
