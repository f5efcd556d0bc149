import math

import numpy as np
import pytest
from scipy import stats

from tests.support.reference_baselines import predict_reference
from trainables.estimators.base import Estimator
from trainables.evaluation import Baseline, TestSet
from trainables.problem import Problem
from trainables.tasks.base import Task

LINEAR, SPARSE = "linear_regression", "sparse_regression"
RELU, TREE = "relu_network", "decision_tree"
NETWORK = {"name": "relu_net", "steps": 30}


@pytest.mark.parametrize("distribution", ["train", "orthants", "subspace"])
@pytest.mark.parametrize(
    ("spec", "task", "noise"),
    [
        ("least_squares", LINEAR, 0),
        ("least_squares", LINEAR, 0.5),
        ("ridge", LINEAR, 0.5),
        ({"name": "ridge", "penalty": 3}, RELU, 0),
        ("averaging", LINEAR, 0),
        ("nearest_neighbors", TREE, 0),
        ({"name": "nearest_neighbors", "neighbors": 50}, LINEAR, 0),
        ("nearest_weight", LINEAR, 0),
        *[("memorization", task, noise) for task in (LINEAR, RELU, TREE) for noise in (0, 1)],
        ("lasso", SPARSE, 0),
        ({"name": "lasso", "alpha": 0.3}, SPARSE, 0.5),
        ("tree", TREE, 0),
        ({"name": "tree", "max_depth": None}, TREE, 0),
        ("tree_sign", TREE, 0),
        ("xgboost", TREE, 0),
        ({"name": "xgboost_sign", "tree_method": "hist", "n_estimators": 5}, TREE, 0),
        (NETWORK, RELU, 0),
        (NETWORK | {"optimizer": "sgd", "bias": True}, RELU, 0),
        (NETWORK | {"hidden": 7, "batch_size": 100, "bias": True}, LINEAR, 0),
    ],
    ids=str,
)
def test_estimator_matches_reference_on_each_prompt(spec, task, noise, distribution):
    problem = Problem(Task.find(task).parse({"d": 6, "points": 16, "noise": noise}), 30, 0)
    estimator, lengths = Estimator.from_spec(spec), [0, 1, 2, 5, 6, 7, 15]
    prompts = problem.test_prompts(distribution, range(4))
    expected = predict_reference(estimator, problem, prompts, lengths)
    actual = estimator.predict(problem, prompts, lengths)[..., 0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_boosting_kernel_equals_xgboost_on_random_settings(seed):
    """Equality is exact, because a difference in rounding could select another split."""
    rng, estimator_type = np.random.default_rng(seed), Estimator.find("xgboost")
    spec = {key: rng.choice(values).item() for key, values in estimator_type.search_space.items()}
    estimator = Estimator.from_spec(spec | {"name": ("xgboost", "xgboost_sign")[seed % 2]})
    settings = {"d": int(rng.integers(1, 9)), "points": 60, "noise": rng.choice([0, 0.5]).item()}
    problem = Problem(Task.find(TREE).parse(settings), math.inf, seed)
    prompts = problem.test_prompts(f"scale_w={10.0 ** rng.integers(-3, 3)}", range(1))
    lengths = [int(rng.integers(1, 8)), int(rng.integers(8, 60))]
    expected = predict_reference(estimator, problem, prompts, lengths)
    np.testing.assert_array_equal(estimator.predict(problem, prompts, lengths)[..., 0], expected)


def compute_losses(estimator, task, n, k=math.inf, distribution="prior", samples=1280, **settings):
    test = TestSet(Problem(Task.find(task).parse(settings), k, 0), distribution, samples, (n,))
    predictions = Baseline(Estimator.from_spec(estimator), test).predict(range(samples))
    return test.compute_losses(predictions, test.compute_targets()).flatten().numpy()


@pytest.mark.parametrize(
    ("estimator", "task", "n", "k", "risk", "standard_error"),
    [
        *[("least_squares", LINEAR, n, math.inf, 1 - n / 20, 0) for n in (0, 5, 10, 19)],
        *[("averaging", LINEAR, n, math.inf, 21 / n, 0) for n in (10, 40)],
        # From runs of Garg et al.'s code, and from their appendix B.7.
        ("nearest_neighbors", LINEAR, 20, math.inf, 0.79, 0.01),
        ("lasso", SPARSE, 5, math.inf, 0.61, 0.02),
        ("nearest_neighbors", TREE, 100, math.inf, 1.01, 0.02),
        ("nearest_weight", LINEAR, 40, 10_000, 0.505, 0.002),
    ],
)
def test_estimator_risk_matches_theory_and_paper(estimator, task, n, k, risk, standard_error):
    actual = compute_losses(estimator, task, n, k, samples=4000)
    assert abs(actual.mean() - risk) < 3 * math.hypot(stats.sem(actual), standard_error)


@pytest.mark.parametrize("n", [20, 40])
def test_least_squares_is_exact_with_at_least_d_examples(n):
    assert compute_losses("least_squares", LINEAR, n).mean() < 1e-6


def test_bayes_estimator_has_lowest_risk_on_matching_distribution():
    def compute_risk(estimator, distribution):
        return compute_losses(estimator, LINEAR, 4, 16, distribution, d=4, noise=0.5).mean()

    assert compute_risk("memorization", "train") < compute_risk("ridge", "train")
    other_risks = [compute_risk(name, "prior") for name in ("memorization", "least_squares")]
    assert compute_risk("ridge", "prior") < min(other_risks)


def test_baseline_id_is_shared_only_for_equal_estimator_and_prompts():
    def get_id(estimator, distribution, k, **settings):
        problem = Problem(Task.find(LINEAR).parse(settings), k, 0)
        return Baseline(Estimator.from_spec(estimator), TestSet(problem, distribution, 8, (3,))).id

    shared_cases = [("prior", 4), ("prior", 8), ("train", math.inf)]
    shared_id = get_id("ridge", "prior", 4, curriculum=False)
    assert {get_id("ridge", *case) for case in shared_cases} == {shared_id}
    ids = [get_id("ridge", "train", 4), get_id("ridge", "train", 8), get_id("ridge", "prior", 4)]
    ids += [get_id("memorization", "prior", 4), get_id("memorization", "prior", 8)]
    ids += [get_id("ridge", "prior", 4, noise=1)]
    ids += [get_id({"name": "ridge", "penalty": 1}, "prior", 4)]
    ids += [get_id("ridge", "train", math.inf, prompts=count) for count in (5, 6)]
    assert len(set(ids)) == len(ids)
