"""Expands a grid's axes and variants into distinct, validated cells."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.eval_spec import EvalSpec
from orchestrator.grid.axes import MAX_CELLS, generate_values, is_generator
from orchestrator.grid.config import GridConfig
from orchestrator.grid.parsing import format_yaml
from orchestrator.grid.plug_in_modules import prepare_imports, record_imports
from orchestrator.grid.report import ReportConfig, validate_labels
from orchestrator.grid.resources import ResourcesConfig
from orchestrator.grid.source import GridSource, find_grid, read_source
from orchestrator.grid.transitions import RefineConfig
from trainables.settings import VERSION_KEYS, SettingError, SettingPath, call_with_path
from trainables.training_settings import Training

if TYPE_CHECKING:
    from orchestrator.grid.search import SearchPlan
    from trainables.cell import Cell
    from trainables.checks.fingerprint_cache import FingerprintCache


_Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class CellRequest:
    cell: "Cell"
    eval_spec: EvalSpec


@dataclass(frozen=True)
class Grid:
    name: str
    requests: list[CellRequest]
    transitions: dict[str, Any]
    resources: ResourcesConfig
    search: "SearchPlan"
    refine: RefineConfig | None
    report: ReportConfig
    source: GridSource
    fingerprints: "FingerprintCache"
    """Those of its plug-ins in this process. The store records them, and workers verify them."""


type ParseHook = Callable[[str, GridSource], None]
"""Receives a grid's name and source once its sections are valid, before torch is imported."""


def read_grid(
    grid: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    on_parsed: ParseHook | None = None,
) -> Grid:
    """Return the grid in a file, with a shipped grid's name, or in a mapping."""
    if isinstance(grid, Mapping):
        source = GridSource(format_yaml(grid), Path("grid"), overrides)
    else:
        source = read_source(find_grid(os.fspath(grid)), overrides)
    prepare_imports(source.directory, repr(source.data))
    try:
        return expand_grid(source, on_parsed)
    finally:
        record_imports()


def expand_grid(source: GridSource, on_parsed: ParseHook | None = None) -> Grid:
    """Return the grid, or raise `UsageError` with the file and line of the first error."""
    try:
        config = GridConfig.parse({"name": source.path.stem, **source.data})
        if on_parsed:
            on_parsed(config.name, source)
        variants, cell_count = [], 0
        for axes, origins in _generate_variant_axes(config):
            with _locate_errors(origins):
                variants.append((axes := _expand_generators(axes), origins))
            if (cell_count := cell_count + math.prod(map(len, axes.values()))) > MAX_CELLS:
                cause = f"{cell_count:,} cells exceed the limit of {MAX_CELLS:,}; split the grid"
                raise SettingError(("cells",), cause)

        # These import torch, which is slow, so they are deferred until the cheap checks pass.
        from orchestrator.grid.analysis_options import resolve_transitions, validate_refinement
        from orchestrator.grid.evaluation import resolve_eval_specs
        from orchestrator.grid.search import resolve_search
        from trainables.checks.fingerprint_cache import FingerprintCache

        cells = list({cell.id: cell for v in variants for cell in _generate_cells(*v)}.values())
        eval_specs = resolve_eval_specs(config.evaluate, cells)
        requests = list(map(CellRequest, cells, eval_specs))
        transitions = resolve_transitions(config.transitions, cells, eval_specs)
        search = resolve_search(config.search, cells)
        transitions["searched"] = list(search.training)
        if config.refine and config.refine.target_ratio:
            transitions["target_ratio"] = config.refine.target_ratio
        validate_labels(config.report, cells, eval_specs)
        validate_refinement(config.refine, transitions)
    except SettingError as error:
        raise source.locate_error(error) from None
    sections = transitions, config.resources, search, config.refine, config.report
    return Grid(config.name, requests, *sections, source, FingerprintCache())


def _generate_variant_axes(config: GridConfig) -> Iterator[tuple[_Axes, dict[str, SettingPath]]]:
    """Yield each variant's axes, and the setting path of the keys that the variant defines."""
    for index, variant in enumerate(config.variants or [{}]):
        origins: dict[str, SettingPath] = dict.fromkeys(variant, ("variants", index))
        axes = {}
        for key, value in (config.cells | variant).items():
            axes[key] = value if isinstance(value, list) else [value]
            if not axes[key]:
                path = (*origins.get(key, ("cells",)), key)
                raise SettingError(path, "an empty list gives no cells; list at least one value")
        yield axes, origins


def _expand_generators(axes: _Axes) -> _Axes:
    """Replace each generator by its values, which are rounded if the setting is an integer."""
    generated = {key for key, values in axes.items() if any(map(is_generator, values))}
    if not generated:
        return axes
    from trainables.cell import Cell

    def generate(key: str, value: Any) -> list[Any]:
        return call_with_path((key,), generate_values, value) if is_generator(value) else [value]

    point = {key: generate(key, next(filter(is_generator, v), v[0]))[0] for key, v in axes.items()}
    config, expanded = Cell.from_config(point).config, dict(axes)
    for key in generated:
        expanded[key], is_integer = [], type(config.get(key)) is int
        for value in axes[key]:
            values = generate(key, value)
            is_rounded = is_integer and is_generator(value)
            expanded[key] += dict.fromkeys(map(round, values)) if is_rounded else values
            if len(expanded[key]) > MAX_CELLS:
                raise SettingError((key,), f"has more values than the limit of {MAX_CELLS:,}")
    return expanded


def _generate_cells(axes: _Axes, origins: dict[str, SettingPath]) -> Iterator["Cell"]:
    """Yield the cells, validating each task and model once, and each `Training` per task type."""
    from trainables.cell import Cell

    training_axes = {key: values for key, values in axes.items() if key in Training.model_fields}
    shape_axes = {key: values for key, values in axes.items() if key not in training_axes}
    trainings: dict[type, list[Training]] = {}
    tasks: dict[Any, Any] = {}
    with _locate_errors(origins):
        for shape in _generate_points(shape_axes):
            # A stored config may name them, but only a store knows the current versions.
            shape = {key: value for key, value in shape.items() if key not in VERSION_KEYS}
            template = Cell.from_config(shape | next(_generate_points(training_axes)))
            # Equal tasks share one object, which a dictionary then finds without a comparison.
            task, model = tasks.setdefault(template.task, template.task), template.model
            if type(task) not in trainings:
                defaults = {k: v for k, v in task.defaults.items() if k in Training.model_fields}
                points = _generate_points(training_axes)
                trainings[type(task)] = [Training.parse(defaults | point) for point in points]
            yield from (Cell(task, model, training) for training in trainings[type(task)])


@contextmanager
def _locate_errors(origins: dict[str, SettingPath]) -> Iterator[None]:
    """Prefix an error's path with the section that defines its setting."""
    try:
        yield
    except SettingError as error:
        origin = origins.get(str(error.path[0]), ("cells",)) if error.path else ("cells",)
        raise SettingError((*origin, *error.path), error.cause) from None


def _generate_points(axes: _Axes) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
