"""Pausing and splitting packs at the end of a sweep."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.execution import balancing, runner
from orchestrator.execution.messages import TrialProgress, request_pause
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.grid.expansion import read_grid
from orchestrator.planning.packing import Hardware, PackSpec
from orchestrator.planning.plan import Plan, RunSegment
from tests.support.grids import SMALL_GRID
from tests.support.tables import assert_same_run
from trainables.cell import Cell
from trainables.tasks.base import Task
from trainables.training.pack import Pack


def simulate_sweep(cells, core_count, get_slowdown=lambda _: 1.0, **resources):
    """Run a scheduler on simulated cores. Return their utilisation and the number of trials."""
    cells = {"task": "normal_means", "epochs": 10**6} | cells
    grid = read_grid({"cells": cells, "resources": resources})
    steps = {request.cell.id: 0 for request in grid.requests}

    def replan(requests):
        return Plan([RunSegment([r], steps[r.cell.id]) for r in requests])

    hardware = Hardware(core_count)
    scheduler = PackScheduler(replan(grid.requests), grid.resources, hardware, replan, None)
    tick_seconds = sum(pack.seconds for pack in scheduler.schedule.packs) / core_count / 200
    busy_counts = []
    while list(iter(scheduler.dequeue_trial, [])) or scheduler.running:
        busy_counts.append(len(scheduler.running))
        for number, attempt in list(scheduler.running.items()):
            pack, progress = attempt.pack, attempt.progress
            fraction = min(1, progress.fraction + tick_seconds / pack.seconds / get_slowdown(pack))
            for segment in pack.segments:
                steps[segment.requests[0].cell.id] = segment.start_step + int(
                    fraction * segment.steps
                )
            outcome = "done" if fraction == 1 else "paused" if attempt.is_pausing else None
            seconds = progress.seconds + tick_seconds
            scheduler.record_progress({number: TrialProgress(fraction, seconds, outcome=outcome)})
            scheduler.select_trial_to_pause()
    assert set(steps.values()) == {10**6}
    assert scheduler.crash_count == 0
    return sum(busy_counts) / len(busy_counts) / core_count, len(scheduler.started)


@given(run_count=st.integers(4, 12), core_count=st.integers(2, 4))
@settings(max_examples=12)
def test_runs_that_do_not_divide_evenly_keep_the_cores_busy(run_count, core_count):
    utilisation, trial_count = simulate_sweep(
        {"m": 128, "k": [*range(1, run_count + 1)]}, core_count
    )
    assert utilisation > 0.93
    assert trial_count < 3 * run_count


@pytest.mark.parametrize(("resources", "is_split"), [({}, True), ({"pack": 8}, False)])
def test_slow_pack_is_split_unless_the_grid_fixes_the_pack_size(resources, is_split):
    utilisation, trial_count = simulate_sweep(
        {"m": 4, "k": [*range(1, 17)]},
        2,
        lambda p: 2 if p.name.endswith("k1-8") else 1,
        **resources,
    )
    assert (utilisation > 0.95, trial_count > 2) == (is_split, is_split)


def test_pack_that_is_about_to_finish_is_not_paused():
    assert balancing.select_pack_to_pause([], [5.0], [True], 2) is None
    assert balancing.select_pack_to_pause([100.0], [5.0, 50.0], [True, True], 2) is None
    assert balancing.select_pack_to_pause([100.0], [10.0, 50.0], [True, True], 2) == 0


def test_paused_trial_resumes_with_identical_results(sweep, tmp_path, monkeypatch):
    run_pack, outcomes = runner.PackRunner.run_pack, []

    def run_and_pause_first_trial(self):
        for index, _ in enumerate(run_pack(self)):
            if (self.number, index) == (0, 0):
                request_pause(self.store, 0)
            self.poll_pause_request()
            yield
        outcomes.append((self.progress.outcome, self.step))

    sweep(SMALL_GRID, "epochs=210", store="expected")
    monkeypatch.setattr(runner.PackRunner, "run_pack", run_and_pause_first_trial)
    sweep(SMALL_GRID, "epochs=210")
    assert [outcome for outcome, _ in outcomes] == ["paused", "done"]
    assert 0 < outcomes[0][1] < outcomes[1][1]
    assert_same_run(tmp_path / "store", tmp_path / "expected")


@pytest.mark.parametrize("task", Task.built_in())
def test_splitting_a_pack_leaves_every_bit_unchanged(task):
    config = {"task": task, "m": 8, "l": 1, "h": 2, "batch_size": 7, "max_grad_norm": 0.1}
    cells = [Cell.from_config(config | {"k": k, "seed": k}) for k in (3, 5, 8, 13, 21)]
    packs = [Pack(part) for part in (cells, cells[:1], cells[1:])]
    for pack in packs:
        pack.train_steps(3)
    assert torch.equal(packs[0].weights, torch.cat([packs[1].weights, packs[2].weights]))


def test_pack_is_not_divisible_on_the_reference_backend(monkeypatch):
    grid = read_grid({"name": "two", "cells": {"task": "normal_means", "k": [1, 2]}})
    pack = PackSpec([RunSegment([request], 0) for request in grid.requests], 1.0, 1, 0)
    assert pack.is_divisible
    monkeypatch.setenv("ICLSWEEP_BACKEND", "reference")
    assert not pack.is_divisible
