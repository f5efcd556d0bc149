"""A grid cell: its validated settings, including defaults, and the ids derived from them."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainables.models.base import Model
from trainables.models.module import ModuleModel
from trainables.models.registry import find_model_class
from trainables.optimizers.base import Optimizer
from trainables.problem import Problem
from trainables.settings import (
    VERSION_KEYS,
    SettingError,
    Settings,
    call_with_path,
    compute_json_digest,
    format_choices,
    format_unknown_choice,
)
from trainables.tasks.base import Task
from trainables.training_settings import Training


class PackKey(NamedTuple):
    """The settings that must be equal for runs to train as one batched model."""

    task: Task
    model: Model
    batch_size: int
    precision: str

    @property
    def has_built_in_fp32_model(self) -> bool:
        """Whether the model computes only with `trainables.ops`, on its fp32 kernels."""
        is_built_in = not (self.model.is_plug_in or isinstance(self.model, ModuleModel))
        return is_built_in and self.precision == "fp32"


@dataclass(frozen=True)
class Cell:
    """A run at one number of epochs. Cells with one `run_id` are snapshots of one trajectory."""

    task: Task
    model: Model
    training: Training

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Cell":
        """Build a cell from the flat settings under a grid's `cells`, or raise `SettingError`."""
        if config.get("task") is None:
            choices = format_choices(Task.built_in())
            raise SettingError(("task",), f"is missing. Choose from {choices}")
        task_type = call_with_path(("task",), Task.find, config["task"])
        settings = {"model": "gpt2", **task_type.defaults, **config}
        model_type = call_with_path(("model",), find_model_class, settings["model"])
        versions = [settings.pop(key, 1) for key in VERSION_KEYS]
        group_by_key = _map_keys_to_groups(task_type, model_type)
        groups: list[dict[str, Any]] = [{}, {}, {}, {}]
        for key, value in settings.items():
            if key not in group_by_key:
                raise SettingError((key,), format_unknown_choice("setting", key, group_by_key))
            groups[group_by_key[key]][key] = value
        # Many cells share a task and a model, so the validated pair is cached.
        task, model = _parse_task_and_model(
            task_type, model_type, json.dumps([*groups[:2], versions], default=str)
        )
        return cls(task, model, Training.parse(groups[2]))

    @property
    def config(self) -> dict[str, Any]:
        """All settings, in the flat format that `from_config` accepts."""
        return {
            "task": self.task.name,
            "model": self.model.name,
            **self.task.describe_version("task_version"),
            **self.model.describe_version("model_version"),
            **self.task.model_dump(mode="json"),
            **self.model.model_dump(mode="json"),
            **self.training.model_dump(mode="json"),
        }

    @property
    def identity(self) -> dict[str, Any]:
        """`config` with component versions, and without `ADDED_LATER` settings at their default."""
        identity = self.training.identity()
        for component in (self.task, self.model):
            identity[component.kind] = f"{component.name} v{component.full_version}"
            identity |= component.identity()["settings"]
        return identity | ({"held_out": True} if self._holds_out_prompts else {})

    @property
    def _holds_out_prompts(self) -> bool:
        """Stores of the first release have such runs, validated on their training prompts."""
        return self.task.prompts is not None and self.training.early_stopping is not None

    @functools.cached_property
    def run_id(self) -> str:
        digests = f'"{self.task.identity_digest}", "{self.model.identity_digest}"'
        digests += ', "held_out"' if self._holds_out_prompts else ""
        return compute_json_digest(f"[{digests}, {self.training.run_identity_json}]")

    @functools.cached_property
    def id(self) -> str:
        return f"{self.run_id}-{self.epochs}"

    @property
    def epochs(self) -> int:
        return self.training.epochs

    @property
    def optimizer(self) -> Optimizer:
        return self.training.optimizer

    def with_settings(self, **settings: Any) -> "Cell":
        return Cell.from_config(self.config | settings)

    @property
    def has_known_training_set(self) -> bool:
        """False for imported weights that were trained on a pool, which cannot be reproduced."""
        has_pool = math.isfinite(self.training.k) or self.task.prompts is not None
        return not (self.training.imported and has_pool)

    @property
    def problem(self) -> Problem:
        seed, pool_seed = self.training.seed, self.training.pool_seed
        return Problem(self.task, self.training.k, seed, None if pool_seed == seed else pool_seed)

    @property
    def pack_key(self) -> PackKey:
        return PackKey(self.task, self.model, self.training.batch_size, self.training.precision)


@functools.cache
def _map_keys_to_groups(task_type: type[Task], model_type: type[Model]) -> dict[str, int]:
    """Return each key's group index: task (0), model (1), training (2) or class name (3)."""
    group_by_key = {"task": 3, "model": 3}
    settings_types: list[type[Settings]] = [task_type, model_type, Training]
    for index, settings_type in enumerate(settings_types):
        for key in settings_type.model_fields:
            if group_by_key.setdefault(key, index) != index:
                cause = f"the cell defines the setting {key!r} twice; rename the plug-in's field"
                raise SettingError(("task",), cause)
    return group_by_key


@functools.lru_cache(maxsize=4096)
def _parse_task_and_model(
    task_type: Any, model_type: Any, settings_json: str
) -> tuple[Task, Model]:
    task_settings, model_settings, (task_version, model_version) = json.loads(settings_json)
    task = task_type.parse(task_settings).with_version(task_version)
    model = model_type.parse(model_settings).with_version(model_version)
    try:
        model.check_fit(task)
    except ValueError as error:
        raise SettingError(("model",), str(error)) from error
    return task, model
