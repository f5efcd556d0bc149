import json
import time

import pytest

from orchestrator.execution import monitor
from orchestrator.execution.messages import TrialProgress
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.execution.stage_runner import describe_costliest_shapes
from orchestrator.grid.expansion import read_grid
from orchestrator.planning.packing import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.store import layout


def test_monitor_tracks_trials_and_limits_shape_labels(write_grid, tmp_path):
    cells = {"task": "normal_means", "k": 2, "m": 4, "h": 1, "l": [*range(1, 121)], "epochs": 9}
    grid = read_grid(write_grid(json.dumps({"cells": cells})))
    layout.create_store(store := layout.locate_store(tmp_path / "store"))
    scheduler = PackScheduler(
        make_plan(grid.requests, store), grid.resources, Hardware(1), None, None
    )
    sweep_monitor, fractions, shapes = monitor.Monitor(scheduler, store, print), [], set()
    for (number,) in iter(scheduler.dequeue_trial, []):
        risks = {"prior": float(number), f"noise={number}": 1.0}
        scheduler.record_progress({number: TrialProgress(fraction=0.5, loss=1.0)})
        progress = sweep_monitor.compute_progress()
        assert progress.trials == [(f"normal_means m4 l{number + 1} h1 k2", 0.5)]
        scheduler.record_progress(
            {number: TrialProgress(1.0, steps=9, risks=risks, cell_count=1, outcome="done")}
        )
        fractions.append(progress.fraction)
        shapes |= progress.losses.keys()
    progress = sweep_monitor.compute_progress()
    assert fractions == sorted(set(fractions))
    assert (progress.fraction, progress.seconds_left, progress.trials) == (1, 0, [])
    assert len(shapes) == monitor.MAX_SHAPES + 1
    assert set(progress.risks) == {(shape, "prior") for shape in shapes}
    assert progress.risks["other", "prior"] == (monitor.MAX_SHAPES + 119) / 2


@pytest.fixture
def build_monitor(tmp_path, monkeypatch):
    """Return a function of a grid's name. Its monitor reads the time from `monitor.now`."""

    def build(grid_name, *overrides):
        grid = read_grid(grid_name, overrides)
        layout.create_store(store := layout.locate_store(tmp_path / "store"))
        plan = make_plan(grid.requests, store)
        scheduler = PackScheduler(plan, grid.resources, Hardware(1), None, None)
        sweep_monitor = monitor.Monitor(scheduler, store, print)
        sweep_monitor.now = time.monotonic()
        monkeypatch.setattr(time, "monotonic", lambda: sweep_monitor.now)
        return sweep_monitor

    return build


def simulate_trial(sweep_monitor, modelled_seconds):
    """Yield the progress every 15 s, while the first pack completes each of `modelled_seconds`."""
    scheduler = sweep_monitor.scheduler
    pack = scheduler.running[number := scheduler.dequeue_trial()[0]].pack
    for seconds in modelled_seconds:
        sweep_monitor.now += 15
        scheduler.record_progress({number: TrialProgress(seconds / pack.seconds, seconds=1)})
        yield sweep_monitor.compute_progress()


def test_percentage_moves_although_other_cells_take_most_of_the_time(build_monitor):
    sweep_monitor = build_monitor("capacity")
    samples = list(simulate_trial(sweep_monitor, [15, 30, 45, 60]))
    assert samples[-1].fraction < 0.0005
    assert len({sample.to_status_dict()["summary"].split()[0] for sample in samples}) == 4
    summary = describe_costliest_shapes(sweep_monitor.scheduler.schedule.packs)
    assert summary.startswith("Most of the estimated time: normal_means m256 l4 h4 (33 cells, 9")


def test_time_left_is_unknown_until_a_trial_has_stopped_early(build_monitor):
    sweep_monitor = build_monitor("quickstart", "epochs=1e9", "early_stopping=true")
    assert {sample.seconds_left for sample in simulate_trial(sweep_monitor, [15, 30])} == {None}
    sweep_monitor.scheduler.record_progress({0: TrialProgress(1.0, 30, outcome="done")})
    assert sweep_monitor.compute_progress().seconds_left < 3600


def test_time_left_is_bounded_during_slow_start_and_follows_throughput(build_monitor):
    sweep_monitor = build_monitor("capacity")
    total_seconds = sum(pack.seconds for pack in sweep_monitor.scheduler.schedule.packs)
    samples = list(simulate_trial(sweep_monitor, [1e-3, 2e-3, *range(5, 500, 5)]))
    assert max(sample.seconds_left for sample in samples) < 4.1 * total_seconds
    assert samples[-1].seconds_left == pytest.approx(3 * total_seconds, rel=0.05)


def test_progress_says_compiling_until_a_trial_has_trained(build_monitor):
    sweep_monitor = build_monitor("quickstart")
    (number,) = sweep_monitor.scheduler.dequeue_trial()
    sweep_monitor.now += 15
    progress = sweep_monitor.compute_progress()
    for text in (progress.format_details(), progress.to_status_dict()["summary"]):
        assert "compiling" in text and "model-steps/s" not in text
    sweep_monitor.scheduler.record_progress({number: TrialProgress(0.1, seconds=1, steps=60)})
    sweep_monitor.now += 15
    assert sweep_monitor.compute_progress().format_details().endswith("2.0 model-steps/s")
