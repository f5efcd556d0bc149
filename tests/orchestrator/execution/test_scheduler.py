"""The scheduler on hardware that changes, and on GPUs of different sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.execution.messages import TrialProgress
from orchestrator.execution.scheduler import PackScheduler
from orchestrator.grid.expansion import read_grid
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.planning.gpu_calibration import GpuProfile
from orchestrator.planning.packing import Hardware
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.store.layout import locate_store

GIB = 2**30
MIXED_GPUS = Hardware(16, 2, GpuProfile(40 * GIB, is_measured=True), 8, 8, max_gpu_bytes=80 * GIB)


@pytest.fixture(scope="module")
def build_scheduler(tmp_path_factory):
    store = locate_store(tmp_path_factory.mktemp("store"))

    def build(hardware, *overrides, **resources):
        grid, failures = read_grid("quickstart", overrides), []
        scheduler = PackScheduler(
            make_plan(grid.requests, store),
            ResourcesConfig(**resources),
            hardware,
            lambda requests: make_plan(requests, store),
            lambda requests, cause: failures.append(cause),
        )
        scheduler.failures = failures
        return scheduler

    return build


def list_cell_ids(attempts):
    return sorted(r.cell.id for a in attempts for r in Plan(a.pack.segments).requests)


@given(core_counts=st.lists(st.integers(1, 64), min_size=2, max_size=4), crashes=st.booleans())
def test_resizing_retains_each_cell_once_in_packs_that_fit(build_scheduler, core_counts, crashes):
    hardware = [Hardware(count, node_cpus=count) for count in core_counts]
    scheduler = build_scheduler(hardware[0], "m=[4, 256]", "k=[1, 2]", "epochs=100")
    expected_ids = list_cell_ids(scheduler.waiting)
    for next_hardware in hardware[1:]:
        if (numbers := scheduler.dequeue_trial()) and crashes:
            scheduler.record_crash(numbers[0], "killed", is_out_of_memory=False)
            scheduler.dequeue_trial()
            scheduler.requeue_unstarted()
        scheduler.set_hardware(next_hardware)
        assert list_cell_ids([*scheduler.waiting, *scheduler.running.values()]) == expected_ids
        assert all(attempt.pack.cpus <= next_hardware.cpus for attempt in scheduler.waiting)


def test_waiting_runs_are_split_when_the_cluster_grows(build_scheduler):
    scheduler = build_scheduler(Hardware(1), "epochs=1e6")
    scheduler.dequeue_trial()
    assert scheduler.dequeue_trial() == []
    scheduler.set_hardware(Hardware(12))
    assert len(list(iter(scheduler.dequeue_trial, []))) == 11


def test_target_size_follows_the_work_and_is_zero_when_no_pack_waits(build_scheduler):
    short = build_scheduler(Hardware(64), "epochs=10")
    assert short.count_target_devices() == 1
    run_count = sum(len(attempt.pack.segments) for attempt in short.waiting)
    assert build_scheduler(Hardware(1), "epochs=1e8").count_target_devices() == run_count
    assert build_scheduler(Hardware(1), "epochs=1e8", scale_to=3).count_target_devices() == 3
    list(iter(short.dequeue_trial, []))
    assert short.count_target_devices() == 0


def test_run_gets_larger_fraction_and_larger_gpu_before_it_fails(build_scheduler):
    scheduler = build_scheduler(MIXED_GPUS, "m=4", "k=[1, 2]", "seed=0", gpu=0.25, pack=2)
    requests = []
    while not scheduler.failures:
        for number in scheduler.dequeue_trial():
            pack = scheduler.running[number].pack
            requests.append((len(pack.segments), pack.gpu_fraction, pack.min_gpu_bytes // GIB))
            scheduler.record_progress({number: TrialProgress(outcome="out of memory")})
    assert requests[:5] == [(2, 0.25, 1), (1, 0.25, 1), (1, 0.5, 1), (1, 1, 1), (1, 1, 80)]
    assert "ran out of memory with one run" in scheduler.failures[0]
    assert requests[5:] == [(1, 0.25, 1)]  # The other run still starts.


def test_run_that_exceeds_the_small_gpu_is_restricted_to_the_large_one(build_scheduler):
    scheduler = build_scheduler(MIXED_GPUS, "m=[4, 512]", "batch_size=20000", "k=1", "seed=0")
    large, small = (attempt.pack.min_gpu_bytes for attempt in scheduler.waiting)
    assert small <= 40 * GIB < large <= 80 * GIB
