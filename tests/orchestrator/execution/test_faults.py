"""Recovery from corrupt files, out-of-memory errors and crashed trials, without Ray."""

import errno
import os
import shutil

import pandas as pd
import pytest
import torch

from orchestrator.commands.run import run_sweep
from orchestrator.errors import StoreError
from orchestrator.execution import runner
from orchestrator.execution.failures import classify_error
from orchestrator.execution.local_executor import LocalExecutor
from orchestrator.execution.retry import RetryPolicy
from orchestrator.execution.runner import PackRunner
from orchestrator.grid.expansion import read_grid
from orchestrator.planning import calibration
from orchestrator.store.index import SweepStatus
from orchestrator.store.layout import locate_store, open_store
from tests.support.grids import SMALL_GRID
from tests.support.tables import ROUNDING_TOLERANCE, assert_same_run
from trainables.evaluation import Baseline


@pytest.fixture(autouse=True)
def train_single_steps(monkeypatch):
    """Faults are injected between chunks, and these runs are shorter than one."""
    monkeypatch.setattr("trainables.training.pack._CPU_CHUNK_SIZES", [1])


def count_statuses(store):
    return {status: n for status, n in SweepStatus.read(open_store(store)).counts.items() if n}


def assert_matches_fresh_store(directory):
    store, fresh = directory / "store", directory / "fresh"
    assert_same_run(store, fresh, **ROUNDING_TOLERANCE)
    actual, expected = (
        pd.read_parquet(path / "projections").sort_values(["cell_id", "x", "y"])
        for path in (store, fresh)
    )
    assert actual.cell_id.tolist() == expected.cell_id.tolist()
    assert actual.y.tolist() == pytest.approx(expected.y.tolist(), abs=1e-4)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_byte(path, offset=60):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


def flip_tensor_byte(path):
    flip_byte(path, offset=-4)


TENSOR_CORRUPTIONS = truncate_file, flip_tensor_byte


@pytest.mark.parametrize(
    ("pattern", "corrupt", "override"),
    [
        *[(f"{table}/*", truncate_file, None) for table in ("metrics", "pairs", "cells", "losses")],
        ("searches/*", truncate_file, None),
        ("metrics/*", flip_byte, None),
        ("projections/*", truncate_file, None),
        ("sweeps/*.json", truncate_file, None),
        *[("states/*", corrupt, "epochs=30") for corrupt in TENSOR_CORRUPTIONS],
        *[("weights/*", corrupt, "evaluate.samples=600") for corrupt in TENSOR_CORRUPTIONS],
        *[("baselines/*", corrupt, "m=[4, 8]") for corrupt in TENSOR_CORRUPTIONS],
    ],
)
def test_sweep_quarantines_and_regenerates_corrupt_file(
    sweep, tmp_path, caplog, pattern, corrupt, override
):
    grid = SMALL_GRID, "evaluate.projections=4"
    sweep(*grid)
    shutil.copytree(tmp_path / "store", tmp_path / "fresh")
    corrupt(corrupt_path := min((tmp_path / "store").glob(pattern)))
    content, grid = corrupt_path.read_bytes(), (*grid, override or "seed=0")
    assert sweep(*grid).steps == sweep(*grid, store="fresh").steps
    assert f"{corrupt_path} is corrupt" in caplog.text
    assert [path.read_bytes() for path in (tmp_path / "store/_damaged").iterdir()] == [content]
    assert set(count_statuses(tmp_path / "store")) == {"done"}
    assert_matches_fresh_store(tmp_path)


def test_sweep_regenerates_rows_lost_while_it_runs(sweep, tmp_path):
    def corrupt(index, scheduler):
        if index == 11:
            scheduler.replan([])  # It compacts the staged rows.
            (tmp_path / "store/metrics/part-00000.parquet").unlink()
        if index == 22:
            truncate_file(max((tmp_path / "store/_inbox").iterdir()))

    scheduled = sweep(SMALL_GRID, "epochs=[10, 20]", on_yield=corrupt)
    assert (scheduled.steps, len(scheduled.requests)) == (40, 4 + 3)
    sweep(SMALL_GRID, "epochs=[10, 20]", store="fresh")
    assert_matches_fresh_store(tmp_path)


def test_full_disk_aborts_sweep_without_failing_cells(sweep, tmp_path, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
        sweep(on_yield=lambda index, _: patch.setattr(os, "fsync", raise_no_space))
    assert count_statuses(tmp_path / "store") == {"pending": 2}
    assert list(tmp_path.glob("store/**/*.partial")) == []
    sweep()
    assert count_statuses(tmp_path / "store") == {"done": 2}


def test_plug_in_file_not_found_error_fails_cells(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(runner.Pack, "train_chunk", lambda *_: (tmp_path / "absent").read_text())
    sweep()
    assert count_statuses(tmp_path / "store") == {"failed": 2}


def test_baseline_error_aborts_sweep_before_training(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(Baseline, "predict", lambda *_: 1 / 0)
    sweep()
    (cause,) = SweepStatus.read(open_store(tmp_path / "store")).causes
    assert "ZeroDivisionError" in cause
    assert not (tmp_path / "store/weights").exists()


def build_raiser(error):
    def allocate():
        raise error

    return allocate


@pytest.mark.parametrize(
    "allocate",
    [build_raiser(torch.OutOfMemoryError()), lambda: bytearray(2**60), lambda: torch.empty(2**58)],
    ids=["cuda", "python", "cpu allocator"],
)
def test_pack_is_halved_and_resumed_when_out_of_memory(
    sweep, tmp_path, monkeypatch, caplog, allocate
):
    grid, train_chunk, steps = (SMALL_GRID, "k=[1, 2, 3, 4]"), runner.Pack.train_chunk, []
    sweep(*grid, store="fresh")

    def train_with_memory_limit(pack, max_steps):
        if len(pack.runs) > (4 if pack.step < 8 else 2 if pack.step < 15 else 1):
            allocate()
        steps.append(len(pack.runs))
        return train_chunk(pack, max_steps)

    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr(runner.Pack, "train_chunk", train_with_memory_limit)
    sweep(*grid)
    assert steps == 8 * [4] + 2 * (7 * [2] + 2 * 5 * [1])
    assert "k1-4 ran out of memory. Retrying with pack=2." in caplog.text
    assert_matches_fresh_store(tmp_path)


def test_single_run_fails_with_cause_when_out_of_memory(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(runner.Pack, "train_chunk", lambda *_: torch.empty(2**58))
    sweep()
    assert count_statuses(tmp_path / "store") == {"failed": 2}
    assert "allocate" in SweepStatus.read(open_store(tmp_path / "store")).causes[0]


CUDA_OUT_OF_MEMORY_ERRORS = [
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"),
]


@pytest.mark.parametrize("error", CUDA_OUT_OF_MEMORY_ERRORS)
def test_cuda_allocation_failure_is_retried_even_if_another_error_follows(error):
    capture_error = RuntimeError("CUDA error: operation failed due to a previous error")
    assert classify_error(capture_error) == "failed"
    capture_error.__context__ = error
    assert classify_error(error) == classify_error(capture_error) == "out of memory"


def test_runs_that_do_not_fit_fail_without_dropping_other_packs(sweep, tmp_path, monkeypatch):
    def train_chunk(pack, max_steps, train_chunk=runner.Pack.train_chunk):
        if pack.runs[0].training.k < 4:
            raise CUDA_OUT_OF_MEMORY_ERRORS[1]
        return train_chunk(pack, max_steps)

    monkeypatch.setattr(runner.Pack, "train_chunk", train_chunk)
    sweep(SMALL_GRID, "k=[1, 2, 3, 4]", "resources.pack=1")
    assert count_statuses(tmp_path / "store") == {"failed": 3, "done": 1}


@pytest.mark.parametrize("target", [(runner.Pack, "train_chunk"), (Baseline, "predict")])
def test_local_executor_propagates_error_with_its_frames(write_grid, tmp_path, monkeypatch, target):
    def divide_by_zero(*_):
        return 1 / 0

    monkeypatch.setattr(*target, divide_by_zero)
    grid = read_grid(write_grid(), ["resources.gpu=0"])
    with pytest.raises(ZeroDivisionError) as error:
        run_sweep(grid, locate_store(tmp_path / "store"), LocalExecutor(grid.resources))
    assert error.traceback[-1].name == "divide_by_zero"
    assert count_statuses(tmp_path / "store") == {"pending": 2}


def inject_crashes(monkeypatch, is_fatal):
    """Simulate a kill whenever `is_fatal`. Return a list of each started trial's pool sizes."""
    run_pack, started_packs = PackRunner.run_pack, []

    def run_until_killed(self):
        for index, _ in enumerate(run_pack(self)):
            pool_sizes = [run.requests[0].cell.training.k for run in self.runs if run.requests]
            if index == 0:
                started_packs.append(pool_sizes)
            if is_fatal(self.step, pool_sizes):
                return self._set_outcome("interrupted", "killed")
            yield

    monkeypatch.setattr(PackRunner, "run_pack", run_until_killed)
    return started_packs


def test_crashed_pack_is_always_retried_before_queued_packs(sweep, tmp_path, monkeypatch):
    grid, crash_steps = (SMALL_GRID, "k=[1, 2, 3, 4]", "resources.pack=2"), set(range(2, 20, 2))
    sweep(*grid, store="fresh")
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0.0)
    started_packs = inject_crashes(
        monkeypatch, lambda step, _: step in crash_steps and not crash_steps.remove(step)
    )
    sweep(*grid)
    assert started_packs == 10 * [[1, 2]] + [[3, 4]]
    assert_same_run(tmp_path / "store", tmp_path / "fresh")


def test_run_that_always_crashes_fails_without_its_pack(sweep, tmp_path, monkeypatch):
    started_packs = inject_crashes(monkeypatch, lambda _, pool_sizes: 4 in pool_sizes)
    sweep()
    assert (
        sum(4 in pool_sizes for pool_sizes in started_packs) == RetryPolicy().max_stalled_attempts
    )
    assert count_statuses(tmp_path / "store") == {"done": 1, "failed": 1}
    assert SweepStatus.read(open_store(tmp_path / "store")).causes[0].endswith("killed")


def test_throughput_is_recorded_when_trial_finishes_or_is_stopped(sweep, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        calibration, "record_throughput", lambda _, *arguments: recorded.append(arguments)
    )
    sweep(stop_after=10)
    sweep()
    (stopped_fraction, seconds), (final_fraction, final_seconds) = recorded
    assert 0 < stopped_fraction < final_fraction == 1
    assert min(seconds, final_seconds) > 0


def test_garbage_collection_retains_only_usable_checkpoints(sweep, tmp_path, monkeypatch):
    def list_checkpoint_steps():
        return sorted(int(path.stem.split("-")[1]) for path in tmp_path.glob("store/states/*"))

    def request_status(pack, request_status=runner.Pack.request_status):
        pack.weights[[run.training.k == 4 and pack.step > 5 for run in pack.runs]] = torch.nan
        return request_status(pack)

    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr(runner.Pack, "request_status", request_status)
    sweep()
    assert list_checkpoint_steps() == [20]
    assert count_statuses(tmp_path / "store") == {"done": 1, "diverged": 1}
    sweep(SMALL_GRID, "k=2", "epochs=10", stop_after=4)
    assert list_checkpoint_steps() == [4, 20]
    partial_file = tmp_path / f"store/weights/.{'0' * 32}.partial"
    partial_file.write_bytes(b"truncated")
    sweep()
    assert list_checkpoint_steps() == [20]
    assert not partial_file.exists()
