"""A classification task whose Bayes predictor gains little from a short prompt."""

import math

import torch
from torch.nn.functional import pad

from trainables.estimators.base import Estimator
from trainables.tasks.base import Layout, Prompts
from trainables.tasks.classification import Classification, encode_one_hot

DIMENSION, EXAMPLE_COUNT, FLIP_RATE = 7, 8, 0.05


def compute_probabilities(margins):
    return encode_one_hot(margins > 0, 2) * (1 - 2 * FLIP_RATE) + FLIP_RATE


class Majority(Classification):
    """The label is the sign of a sum of signed inputs, and is sometimes flipped."""

    between = ("memorization", f"{__name__}:Bayes")
    defaults = {"batch_size": 32}

    @property
    def layout(self):
        return Layout(length=EXAMPLE_COUNT, inputs=2 * DIMENSION, outputs=2)

    def draw_functions(self, keys):
        return keys.integers(2, DIMENSION) * 2.0 - 1

    def draw_prompts(self, functions, keys):
        x = keys.fork("x").integers(2, EXAMPLE_COUNT, DIMENSION) * 2.0 - 1
        margins = (x * functions[..., None, :]).sum(-1)
        labels = (margins > 0) ^ (keys.fork("flip").uniform(EXAMPLE_COUNT) < FLIP_RATE)
        previous = pad((x * (2 * labels[..., None] - 1))[..., :-1, :], (0, 0, 1, 0))
        tokens, targets = torch.cat([x, previous], -1), compute_probabilities(margins)
        return Prompts(functions, tokens, encode_one_hot(labels, 2), targets)

    def explain(self, members, prompts):
        x, previous = prompts.tokens.split(DIMENSION, -1)
        log_odds = (previous @ members.T).sign() * math.log(1 / FLIP_RATE - 1) / 2
        return log_odds.cumsum(1), compute_probabilities(x @ members.T)


class Bayes(Estimator):
    task_type = Majority

    def predict(self, problem, prompts, lengths):
        members = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * DIMENSION)
        log_likelihood, predictions = problem.task.explain(members, prompts)
        mean = (log_likelihood.softmax(-1)[..., None] * predictions).sum(-2)
        return problem.task.select(mean, lengths)
