"""Decision trees on the signs of the inputs."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trainables.keys import Keys
from trainables.settings import Number
from trainables.tasks.regression import Regression


class DecisionTree(Regression):
    """A full tree. Each node goes right if its random coordinate is positive; leaves are N(0, 1).

    The parameters are the nodes in breadth-first order: split coordinates, then leaf values.
    """

    between = ("memorization", "tree_sign")
    points_per_dimension = 5

    depth: Annotated[int, Field(ge=1, le=16), Number] = 4

    @property
    def floats_per_point(self) -> int:
        return 8

    def draw_functions(self, keys: Keys) -> Tensor:
        coordinates = keys.fork("splits").integers(self.d, 2**self.depth - 1)
        return torch.cat([coordinates, keys.fork("leaves").normal(2**self.depth)], dim=-1)

    def evaluate(self, functions: Tensor, x: Tensor) -> Tensor:
        # `torch.broadcast_shapes` would import SymPy, which takes 0.4 s.
        batch_shape = np.broadcast_shapes(functions.shape[:-1], x.shape[:-2])
        functions, x = functions.expand(*batch_shape, -1), x.expand(*batch_shape, -1, -1)
        node = torch.zeros(x.shape[:-1], dtype=torch.long, device=x.device)
        for _ in range(self.depth):
            coordinate = functions.gather(-1, node).long()
            node = 2 * node + 1 + (x.gather(-1, coordinate[..., None])[..., 0] > 0)
        return functions.gather(-1, node)

    def scaled(self, functions: Tensor, factor: float) -> Tensor:
        leaf_start = 2**self.depth - 1
        return torch.cat([functions[..., :leaf_start], factor * functions[..., leaf_start:]], -1)

    def normaliser(self, shift: str, value: float | None) -> float:
        return 1.0
