from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.grid.expansion import read_grid
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.planning.cost_model import estimate_run_bytes
from orchestrator.planning.gpu_calibration import GpuProfile
from orchestrator.planning.packing import Hardware, build_schedule
from orchestrator.planning.plan import make_plan
from orchestrator.store.layout import locate_store

GIB = 2**30
LARGE_GPU = GpuProfile(80 * GIB, 1.2e-6, 4e14, 3e12, is_measured=True)


@pytest.fixture(scope="module")
def segments(tmp_path_factory):
    store = locate_store(tmp_path_factory.mktemp("store"))
    return make_plan(read_grid("capacity").requests, store).segments


@given(cpus=st.integers(1, 200), gpus=st.integers(0, 8), size=st.none() | st.integers(1, 40))
def test_schedule_partitions_runs_by_shape_and_orders_them(segments, cpus, gpus, size):
    hardware = Hardware(cpus, gpus, node_cpus=cpus, cpus_per_gpu=cpus / max(1, gpus))
    packs = build_schedule(segments, ResourcesConfig(pack=size), hardware).packs
    assert sorted(id(s) for p in packs for s in p.segments) == sorted(map(id, segments))
    ranks = [-(p.shared_trial or p).seconds if gpus else p.seconds_per_cell for p in packs]
    assert ranks == sorted(ranks)
    for pack in packs:
        assert {s.requests[0].cell.pack_key for s in pack.segments} == {pack.pack_key}
        assert len(pack.segments) <= (size or 512)
        assert 0 < pack.cpus <= cpus
        assert (pack.gpu_fraction > 0) == (gpus > 0)


def test_schedule_orders_earliest_snapshots_first_and_widest_model_last(segments):
    packs = build_schedule(segments, ResourcesConfig(), Hardware(2)).packs
    assert packs[0].segments[0].requests[0].cell.epochs == 100
    assert packs[-1].pack_key.model.m == 256


@pytest.mark.parametrize("cpus", [1, 2, 4])
def test_schedule_splits_one_shape_evenly_across_cores(segments, cpus):
    narrow = [s for s in segments if s.requests[0].cell.model.m == 4]
    packs = build_schedule(narrow, ResourcesConfig(), Hardware(cpus)).packs
    sizes = [len(pack.segments) for pack in packs]
    assert len(sizes) % cpus == 0
    assert max(sizes) - min(sizes) <= 1


def test_short_runs_have_larger_packs_than_long_ones(tmp_path):
    def get_pack_size(epochs):
        grid = read_grid(
            "quickstart", ["m=16", "l=4", "h=4", "evaluate.samples=8", f"epochs={epochs}"]
        )
        segments = make_plan(grid.requests, locate_store(tmp_path)).segments
        return len(build_schedule(segments, ResourcesConfig(), Hardware(1)).packs[0].segments)

    assert 1 < get_pack_size(100_000) < 5 < get_pack_size(10)


def test_schedule_assigns_idle_cores_to_large_runs(segments):
    wide = [s for s in segments if s.requests[0].cell.model.m == 256][:2]
    packs = build_schedule(wide, ResourcesConfig(), Hardware(8, node_cpus=8)).packs
    assert [p.cpus for p in packs] == [4, 4]


def test_auto_gpu_fraction_covers_pack_memory(segments):
    hardware = Hardware(16, 1, gpu=GpuProfile(12 * GIB), cpus_per_gpu=16)
    packs = build_schedule(segments, ResourcesConfig(pack=33), hardware).packs
    for pack in packs:
        run_bytes = estimate_run_bytes(pack.pack_key, on_gpu=True)
        assert pack.gpu_fraction * 12 * GIB >= GIB + len(pack.segments) * run_bytes
    assert packs[0].gpu_fraction > packs[-1].gpu_fraction


@pytest.mark.parametrize("fraction", [None, 0.25])
def test_schedule_has_one_pack_per_shape_on_one_gpu(segments, fraction):
    hardware = Hardware(16, 1, LARGE_GPU, 16, 16)
    packs = build_schedule(segments, ResourcesConfig(gpu=fraction), hardware).packs
    assert len(packs) == len({pack.pack_key for pack in packs}) == 10
    assert [pack.gpu_fraction for pack in packs] == [fraction or 0.5] + 9 * [fraction or 0.125]
    assert (packs[0].pack_key.model.m, packs[0].shared_trial) == (256, None)
    (trial,) = {pack.shared_trial for pack in packs} - {None}
    seconds = [pack.seconds for pack in packs if pack.shared_trial]
    assert len(seconds) == 8
    assert max(seconds) <= trial.seconds < sum(seconds)


def test_shared_trial_is_no_longer_than_the_work_for_each_gpu(segments):
    narrow = [s for s in segments if s.requests[0].cell.model.m <= 16]
    packs = build_schedule(narrow, ResourcesConfig(), Hardware(256, 16, LARGE_GPU, 16, 16)).packs
    gpu_seconds = sum(pack.seconds for pack in packs) / 16
    assert max(pack.shared_trial.seconds for pack in packs if pack.shared_trial) <= gpu_seconds


@pytest.mark.parametrize("gpus", [2, 4, 8])
def test_schedule_has_one_pack_per_gpu_for_one_shape(segments, gpus):
    wide = [s for s in segments if s.requests[0].cell.model.m == 256]
    hardware = Hardware(16 * gpus, gpus, LARGE_GPU, 16, 16)
    packs = build_schedule(wide, ResourcesConfig(), hardware).packs
    assert [pack.gpu_fraction for pack in packs] == gpus * [1]


@pytest.mark.parametrize(
    ("change", "affected_width"),
    [
        ({"launch_seconds": 1.2e-5}, 4),
        ({"tf32_flops": 4e13}, 256),
        ({"bytes_per_second": 3e11}, 256),
    ],
)
def test_gpu_cost_scales_with_profile(segments, change, affected_width):
    def estimate_seconds(gpu):
        packs = build_schedule(segments, ResourcesConfig(), Hardware(16, 1, gpu, 16, 16)).packs
        return {p.pack_key.model.m: p.seconds for p in packs if p.pack_key.model.m in (4, 256)}

    before, after = estimate_seconds(LARGE_GPU), estimate_seconds(replace(LARGE_GPU, **change))
    ratios = {m: after[m] / before[m] for m in before}
    assert max(ratios, key=ratios.get) == affected_width
    assert ratios[affected_width] > 3


def test_slots_are_counted_per_gpu_and_not_limited_by_cores(segments):
    hardware = Hardware(2, 8, cpus_per_gpu=0.25)
    schedule = build_schedule(segments, ResourcesConfig(gpu=0.15), hardware)
    assert schedule.slot_count == 48
    assert 48 * schedule.packs[0].cpus <= 2


def test_schedule_rejects_gpu_fraction_without_gpu(segments):
    with pytest.raises(UsageError, match="no GPU"):
        build_schedule(segments, ResourcesConfig(gpu=0.25), Hardware(2))


@pytest.mark.parametrize(
    "limits", [{"node_bytes": 2**25}, {"gpus": 1, "gpu": GpuProfile(2**25, is_measured=True)}]
)
def test_schedule_rejects_run_that_exceeds_memory(segments, limits):
    with pytest.raises(UsageError, match=r"m = 256.*needs about.*has 33\.6 MB"):
        build_schedule(segments, ResourcesConfig(), Hardware(2, **limits))
