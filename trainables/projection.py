"""The projection of estimates onto the first two principal axes of the pool, for plotting."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainables.problem import Problem

MAX_MEMBERS = 1024


@dataclass(frozen=True)
class PcaProjection:
    """A projection that depends only on the task, k and seed, so it is constant during a run."""

    members: Tensor
    mean: Tensor
    axes: Tensor

    @staticmethod
    def from_problem(problem: Problem) -> "PcaProjection":
        # A plane needs three points, so for k < 3 the axes come from the pool with k = 3.
        size = int(min(max(problem.k, 3), MAX_MEMBERS))
        points = next(replace(problem, k=size).pool(size)).double()
        axes = torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[:2]
        axes = axes * axes.take_along_dim(axes.abs().argmax(1, keepdim=True), dim=1).sign()
        axes = torch.nn.functional.pad(axes, (0, 0, 0, 2 - len(axes)))
        members = points[: 0 if math.isinf(problem.k) else int(problem.k)]
        return PcaProjection(members, points.mean(0), axes)

    def project(self, vectors: Tensor) -> Tensor:
        return (vectors.double() - self.mean) @ self.axes.T

    def find_nearest_members(self, vectors: Tensor) -> list[int | None]:
        if len(self.members) == 0:
            return [None] * len(vectors)
        return torch.cdist(vectors.double(), self.members).argmin(1).tolist()
