"""An example plug-in: predict the next state of a Markov chain from the preceding states."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from trainables.estimators.base import Estimator
from trainables.keys import Keys
from trainables.problem import Problem
from trainables.settings import Size
from trainables.tasks.base import Layout, Prompts, Task


class MarkovChains(Task):
    between = ("memorization", "markov_chains:BigramCounts")
    defaults = {"model": "gpt2", "lr": 1e-3, "batch_size": 32}

    states: Size = 3
    length: Size = 24

    @property
    def layout(self) -> Layout:
        return Layout(length=self.length, inputs=self.states, outputs=self.states)

    def draw_functions(self, keys: Keys) -> Tensor:
        """Return a flattened transition matrix per key. Each row is uniform over the simplex."""
        rows = -keys.uniform(self.states, self.states).log()
        return (rows / rows.sum(-1, keepdim=True)).flatten(-2)

    def draw_prompts(self, functions: Tensor, keys: Keys) -> Prompts:
        matrix = functions.unflatten(-1, (self.states, self.states))
        path = [keys.fork("start").integers(self.states)]
        for quantile in keys.fork("moves").uniform(self.length).unbind(-1):
            row = matrix.take_along_dim(path[-1][..., None, None], dim=-2)[..., 0, :]
            path.append((row.cumsum(-1)[..., :-1] < quantile[..., None]).sum(-1))
        visits = one_hot(torch.stack(path, dim=-1), self.states).float()
        current, next_states = visits[..., :-1, :], visits[..., 1:, :]
        return Prompts(functions, tokens=current, labels=next_states, targets=current @ matrix)

    def read(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the KL divergence, which equals the cross entropy for a one-hot label."""
        return (targets.xlogy(targets) - targets * predictions.clamp(min=1e-30).log()).sum(-1)

    def explain(self, members: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
        """Return each member's log-likelihoods and predictions, which `memorization` needs."""
        matrices = members.unflatten(-1, (self.states, self.states))
        rows = torch.einsum("sti,kij->stkj", prompts.tokens, matrices)
        likelihoods = torch.einsum("stkj,stj->stk", rows[:, :-1], prompts.tokens[:, 1:])
        return pad(likelihoods.log().cumsum(1), (0, 0, 1, 0)), rows


class BigramCounts(Estimator):
    """The posterior mean under the prior: the transition counts with add-one smoothing."""

    task_type = MarkovChains

    def predict(self, problem: Problem, prompts: Prompts, lengths: Sequence[int]) -> Tensor:
        visits = prompts.tokens
        transitions = visits[:, :-1, :, None] * visits[:, 1:, None, :]
        counts = 1 + pad(transitions.cumsum(1), (0, 0, 0, 0, 1, 0))
        row = torch.einsum("sti,stij->stj", visits, counts)
        return (row / row.sum(-1, keepdim=True))[:, list(lengths)]
