"""The contract that every task, model and estimator must satisfy, whether built-in or plug-in.

`iclsweep check GRID` runs these checks on a grid's cells. A failure raises `ContractViolation`.
`iclsweep run` runs those of plug-ins, and stops only at `UnsoundPlugIn`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainables.cell import Cell
from trainables.checks.updates import compute_weight_changes
from trainables.component import Component
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet
from trainables.keys import Keys
from trainables.problem import Problem, draw_from_pool, get_pool_size, split_distribution
from trainables.tasks.base import Prompts, Task
from trainables.trained_model import TrainedModel
from trainables.training.pack import Pack

_SAMPLES, _LABEL_SAMPLES = range(4), range(256)
_POOL_CAUSE = "predict depends on `problem.pool` or `problem.k`; set `needs_pool = True`"


class ContractViolation(AssertionError):
    pass


class UnsoundPlugIn(ContractViolation):
    """A violation that would give wrong or irreproducible results without an error."""


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ContractViolation(cause)


def _require_close(first: Tensor, second: Tensor, cause: str) -> None:
    if not torch.allclose(first.double(), second.double(), rtol=1e-3, atol=1e-4, equal_nan=True):
        raise UnsoundPlugIn(cause)


def _select_lengths(problem: Problem) -> tuple[int, ...]:
    """Return only the first, middle and last length, because fitted baselines are slow."""
    lengths = problem.task.lengths
    return tuple(sorted({lengths[0], lengths[len(lengths) // 2], lengths[-1]}))


def check_prompts(problem: Problem, distribution: str) -> None:
    """Check the prompts' shapes and dtype, and that each depends only on its key."""
    task, layout = problem.task, problem.task.layout
    prompts = problem.test_prompts(distribution, _SAMPLES)
    tokens, expected = prompts.tokens, (len(_SAMPLES), layout.length, layout.inputs)
    _require(tokens.shape == expected, f"tokens have shape {tokens.shape}, expected {expected}")
    _require(tokens.dtype == torch.float32, f"tokens have dtype {tokens.dtype}, expected float32")
    last = problem.test_prompts(distribution, _SAMPLES[-1:])
    for name in ("tokens", "labels", "targets"):
        cause = f"a prompt's {name} depend on more than its key; draw only from `keys`"
        _require_close(getattr(prompts, name)[-1:], getattr(last, name), cause)
    for name in ("labels", "targets"):
        shape, leading = getattr(prompts, name).shape, (len(_SAMPLES), len(task.lengths))
        _require(shape[:-1] == leading, f"{name} have shape {shape}, expected {leading} + outputs")
    reseeded = replace(problem, seed=problem.seed + 1).test_prompts(distribution, _SAMPLES)
    _require(not torch.equal(tokens, reseeded.tokens), "tokens ignore the seed; draw from `keys`")


def check_training_prompts(problem: Problem) -> None:
    """Check that a run's prompts do not depend on the other runs of its pack."""

    def draw_last_run(seeds: list[int]) -> Prompts:
        keys, sizes = Keys.from_seeds(seeds), torch.full((len(seeds),), get_pool_size(problem.k))
        return draw_from_pool(problem.task.during(0), keys, sizes, keys.numbered(0, 3))

    single, packed = draw_last_run([0]), draw_last_run([1, 0])
    for name in ("tokens", "labels"):
        cause = f"a run's {name} depend on more than its keys, which have the shape (runs, batch)"
        _require_close(getattr(single, name)[-1], getattr(packed, name)[-1], cause)


def check_labels(problem: Problem, distribution: str) -> None:
    """Check that no label is padding, whose loss is 0 for every prediction."""
    task, shift = problem.task, split_distribution(distribution)[0]
    lengths = [n for n in task.lengths if n in task.lengths_under(shift)]
    stages = {task, task.during(0)} if distribution == "train" else {task}
    for stage in stages:
        prompts = replace(problem, task=stage).test_prompts(distribution, _LABEL_SAMPLES)
        for name in ("targets", "labels") if distribution == "train" else ("targets",):
            is_padding = _find_padding(stage, getattr(prompts, name))
            if stage is task:
                is_padding = task.select(is_padding[..., None], lengths)
            if is_padding.any():
                raise UnsoundPlugIn(
                    f"{int(is_padding.sum())} of {is_padding.numel()} {name} have a loss of 0 for "
                    "every prediction, as all-zero padding has. They would count as perfect "
                    "predictions; give every output position a valid label and target"
                )


def _find_padding(task: Task, labels: Tensor) -> Tensor:
    """Return a mask, (samples, prompt lengths). A loss may still omit a position of all prompts."""
    layout = task.layout
    position_count = len(range(0, layout.length, layout.stride))
    outputs = Keys.from_seeds(0).normal(position_count, layout.outputs).expand(len(labels), -1, -1)
    losses = [task.loss(task.read(scale * outputs), labels) for scale in (1, -1, 100, -100)]
    is_ignored = (torch.stack(losses) == 0).all(0)
    return is_ignored & ((labels == 0).all(-1) | ~is_ignored.all(0))


def check_loss_minimum(problem: Problem) -> None:
    targets = problem.test_prompts("prior", range(64)).targets  # Few labels may all be equal.
    exact, permuted = (problem.task.loss(values, targets) for values in (targets, targets.flip(0)))
    expected = targets.shape[:-1]
    _require(exact.shape == expected, f"loss returns shape {exact.shape}, expected {expected}")
    _require(exact.mean() < permuted.mean(), "loss is not minimal at predictions == targets")


def _perturb_later_examples(problem: Problem, n: int) -> tuple[Prompts, Prompts]:
    """Return prompts, and a copy with different targets and different data after `n` examples."""
    prompts = problem.test_prompts("prior", _SAMPLES)
    index = problem.task.lengths.index(n)
    tokens, labels = prompts.tokens.clone(), prompts.labels.clone()
    layout = problem.task.layout
    # If only some output positions are predictions, they are taken to be the last ones.
    position = range(0, layout.length, layout.stride)[index - len(problem.task.lengths) :][0]
    start = position + 1
    tokens[:, start:], labels[:, index:] = tokens[:, start:].flip(0), labels[:, index:].flip(0)
    return prompts, replace(prompts, tokens=tokens, labels=labels, targets=prompts.targets.flip(0))


def _require_causality(problem: Problem, predict: Callable[[Prompts, list[int]], Tensor]) -> None:
    for n in _select_lengths(problem) if problem.task.needs_causal_model else ():
        inputs = _perturb_later_examples(problem, n)
        first, second = (torch.as_tensor(predict(prompts, [n])) for prompts in inputs)
        _require_close(first, second, f"the prediction after {n} examples depends on a later label")


class _ProblemWithoutPool(Problem):
    def pool(self, chunk: int) -> Iterator[Tensor]:
        raise UnsoundPlugIn(_POOL_CAUSE)


def check_estimator(problem: Problem, estimator: Estimator) -> None:
    """Check that predictions are finite, deterministic, causal and independent of other prompts."""
    test_set = TestSet(problem, "prior", len(_SAMPLES), _select_lengths(problem))
    batched = Baseline(estimator, test_set).predict(_SAMPLES)
    single = Baseline(estimator, test_set).predict(_SAMPLES[-1:])
    _require_close(batched[-1:], single, "predict is nondeterministic or depends on other prompts")
    _require_causality(problem, partial(estimator.predict, problem))
    for k in () if estimator.needs_pool or not estimator.is_plug_in else (1, 2**30, math.inf):
        other = replace(test_set, problem=_ProblemWithoutPool(problem.task, k, problem.seed))
        _require_close(Baseline(estimator, other).predict(_SAMPLES), batched, _POOL_CAUSE)
    _require(batched.isfinite().all(), "predict returns values that are not finite")


def check_model_training(cell: Cell) -> None:
    """Check that a run is causal, and is equal alone, in a pack and after a resume."""
    training = cell.training.model_copy(update={"batch_size": 4})
    run = replace(cell, training=training)
    other_run = replace(cell, training=training.model_copy(update={"seed": training.seed + 1}))
    single, packed = Pack([run]), Pack([other_run, run])
    initial = single.weights.clone()
    _require_close(initial[0], packed.weights[1], "initial weights depend on more than the seed")
    for pack in (single, packed):
        pack.train_steps(1)
    resumed = Pack([run], states=single.copy_states([0]))
    diverged = single.request_status().read_diverged()
    _require(not any(diverged), "the loss or the weights are not finite after one step")
    _require(not torch.equal(initial, single.weights), "a training step changes no weight")
    cause = "a run's loss depends on the other runs in its pack"
    _require_close(single.compute_losses()[0], packed.compute_losses()[1], cause)
    _require_close(single.compute_losses(), resumed.compute_losses(), "resuming changes the loss")
    with torch.no_grad():
        model = TrainedModel(run, single.copy_snapshot(0).weights)
        _require_causality(cell.problem, partial(cell.task.predict, model))


def check_optimizer(cell: Cell) -> None:
    packed, single = (
        torch.cat(
            [x.flatten(1) for x in compute_weight_changes(cell.optimizer, cell, seeds).values()], 1
        )
        for seeds in ([0, 1], [1])
    )
    _require_close(
        packed[1:], single, "a run's update is nondeterministic or depends on other runs"
    )
    _require(packed.isfinite().all(), "update_weights gives weights that are not finite")


def list_checks(
    cell: Cell, distributions: Sequence[str], estimators: Sequence[Estimator]
) -> Iterator[tuple[str, Component, Callable[[], None]]]:
    """Yield each check's title, subject and function. Its title is equal in every cell."""
    task, name = cell.task, cell.task.name
    # A larger pool makes the checks slower without covering more code.
    problem = replace(cell.problem, k=min(cell.training.k, 8))
    for distribution in distributions:
        check = partial(check_prompts, problem, distribution)
        yield f"{name}: prompts on {distribution}", task, check
    yield f"{name}: prompts in a pack", task, partial(check_training_prompts, problem)
    yield f"{name}: loss", task, partial(check_loss_minimum, problem)
    yield f"{name}: model {cell.model.name}", cell.model, partial(check_model_training, cell)
    yield f"optimizer {cell.optimizer.label}", cell.optimizer, partial(check_optimizer, cell)
    for estimator in estimators:
        check = partial(check_estimator, problem, estimator)
        yield f"{name}: baseline {estimator.label}", estimator, check
