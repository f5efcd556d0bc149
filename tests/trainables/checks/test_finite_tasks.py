"""Tasks with few functions, no noise or padding: their results are right, reported or refused."""

import math
from dataclasses import replace

import pytest
import torch

import orchestrator
from orchestrator.commands.check import check_grid
from orchestrator.errors import UsageError
from orchestrator.grid.expansion import read_grid
from trainables.estimators.memorization import Memorization

MODULE = """
import math
import torch
from torch.nn.functional import pad
from trainables.estimators.base import Estimator
from trainables.tasks.base import Layout, Prompts, Task
from trainables.tasks.classification import Classification, encode_one_hot

class Affine(Classification):
    between = ("memorization", "affine:Uniform")
    modulus: int = 5
    flip: float = 0.0
    padding: float = 0.0
    layout = property(lambda self: Layout(6, 3, self.modulus))

    def draw_functions(self, keys):
        return keys.integers(self.modulus, 2).float()

    def draw_prompts(self, functions, keys):
        x = keys.fork("x").integers(self.modulus, 6).float()
        y = (functions[..., :1] * x + functions[..., 1:]) % self.modulus
        tokens = torch.stack([x, pad(x[..., :-1], (1, 0)), pad(y[..., :-1], (1, 0))], -1)
        labels = encode_one_hot(y, self.modulus) * (keys.uniform(6, 1) > self.padding)
        return Prompts(functions, tokens, labels, labels)

    def explain(self, members, prompts):
        x, last_x, last_y = prompts.tokens[..., None].unbind(-2)
        slope, offset = members.T
        is_wrong = (slope * last_x + offset) % self.modulus != last_y
        is_wrong[:, 0] = False
        log_likelihoods = torch.where(is_wrong, torch.tensor(self.flip).log(), 0).cumsum(1)
        return log_likelihoods, encode_one_hot((slope * x + offset) % self.modulus, self.modulus)

class Uniform(Estimator):
    def predict(self, problem, prompts, lengths):
        modulus = problem.task.modulus
        return torch.full((len(prompts.tokens), len(lengths), modulus), 1 / modulus)

class Interval(Task):
    between = ("memorization", "memorization")
    layout = property(lambda self: Layout(6, 1, 1))

    def draw_functions(self, keys):
        return 3 * keys.normal(1)

    def draw_prompts(self, functions, keys):
        centers = functions[..., None, :].expand(*keys.bits.shape, 6, 1)
        return Prompts(functions, centers + 2 * keys.uniform(6, 1) - 1, centers, centers)

    def explain(self, members, prompts):
        is_outside = (prompts.tokens - members.T).abs() > 1
        return torch.where(is_outside, -math.inf, 0).cumsum(1), members[None, None]
"""
GRID = """
cells: {task: "affine:Affine", k: 3, m: 4, l: 1, h: 1, epochs: 1}
evaluate: {samples: 32}
"""


@pytest.fixture
def load_grid(write_grid):
    """Write the plug-in with one replacement, and read the grid."""

    def read_edited_grid(*overrides, old="", new=""):
        write_grid(MODULE.replace(old, new), "affine.py")
        return read_grid(write_grid(GRID), overrides)

    return read_edited_grid


def test_padding_is_refused_by_check_and_run(load_grid, sweep, tmp_path):
    failures = {title: c for title, c in check_grid(load_grid("padding=[0, 0.2]")) if c}
    assert list(failures) == ["affine:Affine: labels"]
    with pytest.raises(UsageError, match=r"\d+ of 1536 targets have a loss of 0 .* padding"):
        sweep(GRID, "padding=[0, 0.2]")
    assert not (tmp_path / "store").exists()


def test_zero_labels_of_squared_error_are_not_padding(load_grid):
    grid = load_grid("task=affine:Interval", old="3 * keys.normal(1)", new="keys.normal(1).relu()")
    assert dict(check_grid(grid))["affine:Interval: labels"] is None


def test_check_and_run_report_collisions_with_counts(load_grid, sweep, caplog):
    grid = load_grid("k=[25, inf]")
    problem = grid.requests[0].cell.problem
    pool = next(problem.pool(25))
    fresh = problem.test_prompts("prior", range(256)).functions
    fraction = float((fresh[:, None] == pool).all(-1).any(-1).float().mean())
    expected = (
        f"k = 25: the pool has {len(pool.unique(dim=0))} distinct functions, and {fraction:.0%}"
    )
    assert set(dict(check_grid(grid)).values()) == {None}
    assert caplog.text.count(expected) == 1
    sweep(GRID, "k=25")
    assert caplog.text.count(expected) == 2
    caplog.clear()
    list(check_grid(load_grid("task=affine:Interval", "k=1000")))
    assert "distinct" not in caplog.text


def test_memorization_without_consistent_member_is_limit_of_small_noise(load_grid):
    problem = load_grid().requests[0].cell.problem
    prompts, lengths = problem.test_prompts("prior", range(64)), problem.task.lengths
    assert problem.task.explain(next(problem.pool(3)), prompts)[0].isneginf().all(-1).any()
    noisy = replace(problem, task=problem.task.model_copy(update={"flip": math.exp(-32)}))
    actual, expected = (Memorization().predict(p, prompts, lengths) for p in (problem, noisy))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_memorization_does_not_fit_labels_that_prompt_hides(load_grid):
    problem = load_grid("task=affine:Interval").requests[0].cell.problem
    prompts, pool = problem.test_prompts("prior", range(64)), next(problem.pool(3))
    survival = problem.task.explain(pool, prompts)[0].isfinite().sum(1)
    is_best = (survival == survival.amax(-1, keepdim=True)).double()
    expected = is_best @ pool.double() / is_best.sum(-1, keepdim=True)
    torch.testing.assert_close(Memorization().predict(problem, prompts, [5])[:, 0], expected)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("1 / modulus", "math.nan", "affine:Uniform"),
        ("return log_likelihoods,", "return 0 * log_likelihoods,", "memorization"),
    ],
)
def test_run_reports_nan_of_baseline(load_grid, sweep, tmp_path, caplog, old, new, name):
    load_grid(old=old, new=new)
    sweep(GRID)
    metrics = orchestrator.load(tmp_path / "store")
    assert set(metrics.estimator[metrics.risk.isna()]) == {name}
    assert caplog.text.count("is NaN or infinite") == 1
    assert f"Baseline {name} is NaN or infinite" in caplog.text


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("between = None", r"affine:Affine.between must have the type tuple\[.*got None"),
        ("between = 'memorization'", "between must have the type"),
        ("between = ('memorization',)", "between must have the type"),
        ("between = ('memorization', 'rigde')", "between: unknown estimator 'rigde'"),
        ("pass", "must define the class attribute between"),
        ("{valid}; shifts = 'blend='", "shifts must have the type"),
        ("{valid}; pool_shifts = ['blend=']", "pool_shifts: unknown name 'blend='"),
        ("{valid}; defaults = None", "defaults must have the type"),
        ("{valid}; version = 1.5", "version must have the type int"),
        ("{valid}; samples = 0", "samples must be at least 1"),
    ],
)
def test_read_grid_names_malformed_class_attribute(load_grid, definition, message):
    valid = 'between = ("memorization", "affine:Uniform")'
    with pytest.raises(UsageError, match=message):
        load_grid("evaluate.baselines=memorization", old=valid, new=definition.format(valid=valid))


def test_run_refuses_unknown_method(load_grid, sweep):
    load_grid(old="modulus: int = 5", new="modulus: int = 5; method = 'crosover'")
    with pytest.raises(UsageError, match="did you mean 'crossover'"):
        sweep(GRID)
