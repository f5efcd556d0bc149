"""Generates a grid's stages: baseline search, training search, the grid, then refinement."""

from collections.abc import Iterator

from orchestrator.grid.expansion import Grid
from orchestrator.search.baseline_search import search_baselines
from orchestrator.search.stage import Stage
from orchestrator.search.training_search import search_training
from orchestrator.store.filesystem import Store


def generate_stages(grid: Grid, store: Store) -> Iterator[Stage]:
    requests = yield from search_baselines(grid.requests, grid.search, store)
    requests = yield from search_training(requests, grid.search, store)
    yield Stage(grid.name, requests)
    if grid.refine:
        # Deferred, because it imports SciPy, which is slow.
        from orchestrator.search.refinement import generate_refinement_stages

        yield from generate_refinement_stages(requests, grid.refine, grid.transitions, store)
