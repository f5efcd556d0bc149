"""Fingerprints of what a plug-in computes: summaries of its outputs on fixed keys.

They are compared with a tolerance, because rounding differs between machines.
"""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.checks.updates import compute_weight_changes
from trainables.component import Component, SpecComponent
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet
from trainables.keys import Keys
from trainables.measurement import measure_model
from trainables.metrics.base import Metric
from trainables.models.base import Model
from trainables.models.probes import draw_probe_weights
from trainables.ops.backend import REFERENCE, Backend
from trainables.ops.precision import use_forward_precision
from trainables.optimizers.base import Optimizer
from trainables.problem import Problem, split_distribution
from trainables.settings import compute_digest
from trainables.tasks.base import Layout, Prompts, Task
from trainables.training.pack_optimizer import apply_fixed_updates

Fingerprint = dict[str, list[float]]
"""For each named output: its norm, then its projections on fixed random directions."""

_TOLERANCE = 2e-5
"""Relative to an output's norm. It detects a relative change of about 1e-4."""
_PROJECTION_COUNT, _PROMPT_COUNT, _FEW_PROMPTS, _POOL_SIZE, _MAX_POOL_SIZE = 8, 256, 8, 8, 4096
_CPU = torch.device("cpu")
_SPEC_TYPES: dict[str, type[SpecComponent]] = {cls.kind: cls for cls in (Estimator, Metric)}

_Outputs = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Probe:
    """One use of a plug-in: `subject` is a component of `cell`, or is applied to it."""

    subject: Component
    cell: Cell
    distribution: str = "train"
    uses_model_shapes: bool = False
    """Whether an optimizer updates the cell's parameters, instead of three fixed ones."""

    @property
    def dependencies(self) -> tuple[Component, ...]:
        """The other components whose code affects the outputs."""
        task, model = self.cell.task, self.cell.model
        if self.uses_model_shapes:
            return (model,)
        return {"estimator": (task,), "metric": (task, model)}.get(self.subject.kind, ())

    @property
    def _problem(self) -> Problem:
        needs_pool = getattr(self.subject, "needs_pool", False)
        k = min(self.cell.training.k, _MAX_POOL_SIZE) if needs_pool else _POOL_SIZE
        return Problem(self.cell.task, k, 0)

    @property
    def key(self) -> str:
        """A hash that is equal for probes with equal inputs."""
        layout = vars(self.cell.task.layout) if isinstance(self.subject, Model) else None
        inputs = [layout, self.distribution, self._problem.k]
        if self.uses_model_shapes:
            inputs.append(vars(self.cell.task.layout))
        settings = self.subject.identity()["settings"]
        return compute_digest([settings, inputs, [c.identity_digest for c in self.dependencies]])

    def to_dict(self) -> dict[str, Any]:
        spec = self.subject.spec if isinstance(self.subject, SpecComponent) else None
        inputs = {"distribution": self.distribution, "uses_model_shapes": self.uses_model_shapes}
        return {"cell": self.cell.config, "spec": spec, **inputs}

    @staticmethod
    def from_dict(kind: str, values: dict[str, Any]) -> "Probe":
        """Rebuild a probe with the current code, or raise `ValueError` if that is impossible."""
        cell, spec_type = Cell.from_config(values["cell"]), _SPEC_TYPES.get(kind)
        subject = spec_type.from_spec(values["spec"]) if spec_type else getattr(cell, kind)
        return Probe(subject, cell, values["distribution"], values.get("uses_model_shapes", False))

    def compute_fingerprint(self) -> Fingerprint:
        """Return the fingerprint, or {} if the plug-in raises: a sweep reports that error."""
        # The reference backend compiles no kernel.
        with Backend(REFERENCE, "cpu").activate(), use_forward_precision("fp32", _CPU):
            try:
                return {name: summarize_output(value) for name, value in self._generate_outputs()}
            except Exception:
                return {}

    def _generate_outputs(self) -> _Outputs:
        subject, problem = self.subject, self._problem
        if isinstance(subject, Task):
            return _probe_task(problem, self.distribution)
        if isinstance(subject, Model):
            return _probe_model(subject, problem.task.layout)
        if isinstance(subject, Optimizer) and self.uses_model_shapes:
            return _probe_optimizer(subject, self.cell)
        if isinstance(subject, Optimizer):
            return iter([("weights", apply_fixed_updates(subject))])
        if isinstance(subject, Estimator):
            return _probe_estimator(subject, problem)
        assert isinstance(subject, Metric)
        return _probe_metric(subject, self.cell, problem)


def list_differences(first: Fingerprint, second: Fingerprint) -> list[str]:
    """Compare the entries that both have, so that a new optional method is not a change."""
    return [
        name
        for name in sorted(first.keys() & second.keys())
        if not all(
            math.isclose(a, b, rel_tol=0, abs_tol=_TOLERANCE * first[name][0])
            for a, b in zip(first[name], second[name], strict=True)
        )
    ]


def _draw_normal(*shape: int) -> Tensor:
    return Keys.from_seeds(0).fork("fingerprint").normal(*shape)


def summarize_output(value: Any) -> list[float]:
    if isinstance(value, str):  # Bytes are far apart compared with the tolerance.
        value = list(zlib.crc32(value.encode()).to_bytes(4))
    # asinh keeps a few large values from hiding a change in the others.
    x = torch.as_tensor(value).detach().double().flatten().asinh().nan_to_num(3.0, 5.0, -5.0)
    x = torch.nn.functional.pad(x, (0, _PROJECTION_COUNT - len(x) % _PROJECTION_COUNT))
    projections = (x * _draw_normal(len(x))).view(-1, _PROJECTION_COUNT).sum(0)
    return [float(x.norm()), *projections.tolist()]


def sample_values(tensor: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced elements."""
    return tensor.flatten()[:: max(1, math.ceil(tensor.numel() / count))]


def _list_tensors(prompts: Prompts) -> list[tuple[str, Tensor]]:
    values = ((field.name, getattr(prompts, field.name)) for field in fields(prompts))
    return [(name, value) for name, value in values if isinstance(value, Tensor)]


def _probe_task(problem: Problem, distribution: str) -> _Outputs:
    task, layout = problem.task, problem.task.layout
    prompts = problem.test_prompts(distribution, range(_PROMPT_COUNT))
    yield from _list_tensors(prompts)
    yield "normaliser", task.normaliser(*split_distribution(distribution))

    def apply_linear_model(tokens: Tensor) -> Tensor:
        weight = _draw_normal(layout.inputs, layout.outputs) / layout.inputs**0.5
        return (tokens.cumsum(-2) @ weight + 0.5)[..., :: layout.stride, :]

    predictions = task.predict(apply_linear_model, prompts, task.lengths)
    yield "predictions", predictions
    yield "risks", task.loss(predictions, prompts.targets)
    if distribution != "train":
        return
    yield "sizes", repr([*vars(layout).values(), *task.lengths, task.curriculum_end])
    outputs = apply_linear_model(prompts.tokens).requires_grad_()
    with torch.enable_grad():
        losses = task.loss(task.read(outputs), prompts.labels)
        yield "gradient", torch.autograd.grad(losses.sum(), outputs)[0]
    yield "losses", losses
    if task.has_accuracy:
        yield "accuracy", task.is_correct(predictions, prompts.targets)
    if type(task).explain is not Task.explain:
        few_prompts = problem.test_prompts("train", range(_FEW_PROMPTS))
        results = task.explain(next(problem.pool(_POOL_SIZE)), few_prompts)
        yield from zip(("likelihoods", "member predictions"), results, strict=True)
    steps = _find_stage_steps(task)
    yield "stage steps", repr(steps)
    for step in steps:
        stage = Problem(task.during(step), problem.k, 0).test_prompts("train", range(_FEW_PROMPTS))
        yield f"stage {step}", torch.cat([stage.tokens.flatten(), stage.labels.flatten()])


def _find_stage_steps(task: Task) -> list[int]:
    """Return 0, and the first change of the curriculum's stage in each octave of steps."""
    steps = [0]
    for start, stop in itertools.pairwise([0, *(2**power for power in range(21))]):
        if (stage := task.during(start)) != task.during(stop):
            has_changed = lambda step, stage=stage: task.during(step) != stage  # noqa: E731
            steps.append(bisect.bisect_left(range(stop), True, start, key=has_changed))
    return steps


def _probe_model(model: Model, layout: Layout) -> _Outputs:
    initial, weights = draw_probe_weights(model, layout)
    yield "shapes", repr(list(model.shapes(layout).items()))
    yield "initial weights", torch.cat([initial[name].flatten() for name in sorted(initial)])
    parameters = [weights[name].requires_grad_() for name in sorted(weights)]
    tokens = _draw_normal(1, 2, layout.length, layout.inputs)
    with torch.enable_grad():
        keys = Keys.from_seeds([0]) if model.dropout else None
        loss = model.forward(weights, tokens, layout, keys).sin().sum()
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    yield "gradients", torch.cat([grad.flatten() for grad in grads])
    yield "outputs", model.forward(weights, tokens, layout, None)


def _probe_optimizer(optimizer: Optimizer, cell: Cell) -> _Outputs:
    changes = compute_weight_changes(optimizer, cell, [0])
    # Equally many values of each parameter, so that a large one hides no change in a small one.
    yield "weight changes", torch.cat([sample_values(x, 64) for x in changes.values()])


def _probe_estimator(estimator: Estimator, problem: Problem) -> _Outputs:
    lengths = problem.task.lengths
    if estimator.is_slow(problem):
        lengths = lengths[:: -max(1, len(lengths) // 3)][::-1]
    test_set = TestSet(problem, "train", _FEW_PROMPTS, tuple(lengths))
    predictions = Baseline(estimator, test_set).predict(range(_FEW_PROMPTS))
    yield from ((f"predictions at {n}", predictions[:, i]) for i, n in enumerate(lengths))


def _probe_metric(metric: Metric, cell: Cell, problem: Problem) -> _Outputs:
    weights = {k: w[0] for k, w in draw_probe_weights(cell.model, cell.task.layout)[1].items()}
    test_set = TestSet(problem, "train", _FEW_PROMPTS, tuple(cell.task.lengths))
    values = measure_model(metric, cell, weights, test_set, _CPU)
    targets = test_set.compute_targets()
    if (
        scores := metric.score(cell.task, (targets + 2 * targets.flip(0)) / 3, targets)
    ) is not None:
        values["scores of predictions"] = scores
    yield "names", repr([*sorted(values), metric.max_samples])
    yield from values.items()
