import sys
from unittest.mock import Mock

import pytest

from orchestrator.commands.early_start import launch_if_grid_is_new
from orchestrator.grid.expansion import read_grid


@pytest.mark.parametrize(
    ("store", "overrides", "address", "is_launched"),
    [
        ("store", [], "", False),
        ("store", ["epochs=30"], "", True),
        ("new", [], "", True),
        ("new", [], "127.0.0.1:1", False),
    ],
)
def test_ray_is_launched_early_only_for_a_new_grid_without_a_cluster(
    sweep, tmp_path, monkeypatch, store, overrides, address, is_launched
):
    sweep(stop_after=0)
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", address)
    grid, embedded = read_grid(tmp_path / "grid.yaml", overrides), Mock()
    launch_if_grid_is_new(embedded, tmp_path / store, grid.name, grid.source)
    assert embedded.launch.called == is_launched
