"""Sweeps on Ray's real autoscaler, whose `FakeMultiNodeProvider` starts nodes on this machine."""

import pytest

from tests.support.clusters import Cluster
from tests.support.grids import SMALL_GRID
from tests.support.processes import wait_until
from tests.support.tables import read_metrics
from tests.support.trial_gate import LOGICAL_GPU_GRID, TrialGate

pytestmark = [pytest.mark.ray, pytest.mark.slow]

GPU_NODE = {"CPU": 1, "GPU": 1}


@pytest.mark.parametrize("version", [1, 2])
def test_sweep_scales_from_zero_to_two_gpu_nodes_and_back(tmp_path, version):
    """The head has a core, on which `gpu: auto` must not train."""
    with Cluster(tmp_path).run_autoscaling_head(1, GPU_NODE, version) as head:
        gate = TrialGate(head)
        head.write_grid("scaled.yaml", LOGICAL_GPU_GRID + "resources: {scale_to: 2}")
        assert head.count_worker_nodes() == 0
        run = head.start("iclsweep", "run", "scaled.yaml")
        trials = gate.wait_for_trials(2, run)
        assert head.count_worker_nodes() == len({trial["node"] for trial in trials}) == 2
        assert [trial["gpu_fraction"] for trial in trials] == [1, 1]
        gate.release()
        log = head.finish(run).stderr
        wait_until(lambda: head.count_worker_nodes() == 0)
    assert "for the autoscaler, with a target of 2 GPU(s)" in log
    assert "Training on 2 GPUs" in log
    assert len(read_metrics(tmp_path / "results/scaled")) == 24


@pytest.mark.parametrize("version", [1, 2])
def test_autoscaler_without_gpu_nodes_adds_cpus_or_rejects_gpu_fraction(tmp_path, version):
    with Cluster(tmp_path).run_autoscaling_head(0, {"CPU": 1}, version) as head:
        head.write_grid("grid.yaml", SMALL_GRID.replace("[2, 4]", "[2, 3, 4]"))
        run = "iclsweep", "run", "grid.yaml"
        assert "no GPU" in head(*run, "--set=resources.gpu=0.5", status=2).stderr
        assert head.count_worker_nodes() == 0
        log = head(*run, "--set=resources.scale_to=3").stderr  # The autoscaler's limit is 2.
        wait_until(lambda: head.count_worker_nodes() == 0)
    assert "`gpu: auto` selects the CPUs" in log
    assert "Training on 2 CPU cores" in log


def test_nodes_are_released_after_driver_is_killed(tmp_path):
    with Cluster(tmp_path).run_autoscaling_head(0, GPU_NODE, version=2) as head:
        gate = TrialGate(head)
        grid = LOGICAL_GPU_GRID.replace("[2, 4]", "[2, 3, 4]") + "resources: {scale_to: 3, pack: 1}"
        head.write_grid("killed.yaml", grid)
        run = head.start("iclsweep", "run", "killed.yaml")
        gate.wait_for_trials(2, run)
        run.kill()  # Its request for a third node is still pending.
        head.finish(run, -9)
        wait_until(lambda: head.count_worker_nodes() == 0)
