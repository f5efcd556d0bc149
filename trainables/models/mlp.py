"""An MLP on the flattened prompt, as in Tong and Pehlevan (2025)."""

import math
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor
from torch.nn.functional import pad

from trainables import ops
from trainables.keys import Keys
from trainables.models.base import Depth, Model, Shapes, Weights
from trainables.models.layers import Layers, build_linear_shapes, draw_normal_weights
from trainables.ops.hooks import is_observed
from trainables.settings import Size
from trainables.tasks.base import Layout


class Mlp(Model):
    """`l` hidden ReLU layers of width `m`.

    The output at a position is that of the flattened prompt with all later tokens set to 0.
    """

    m: Size = 256
    l: Depth = 2
    h: Annotated[Size, AfterValidator(lambda _: 1)] = 1
    """Always 1, so that a grid can set `h` for its other models."""

    def shapes(self, layout: Layout) -> Shapes:
        shapes = build_linear_shapes("0", layout.length * layout.inputs, self.m)
        for index in range(1, self.l):
            shapes |= build_linear_shapes(str(index), self.m, self.m)
        return shapes | build_linear_shapes("read_out", self.m, layout.outputs)

    def initial_weights(self, layout: Layout, keys: Keys) -> Weights:
        """Draw weights from N(0, 1 / fan-in). Biases are 0."""
        weights = draw_normal_weights(shapes := self.shapes(layout), keys)
        for name, shape in shapes.items():
            if name.endswith(".weight"):
                weights[name] = keys.fork(name).normal(*shape) / math.sqrt(shape[1])
        return weights

    def forward(
        self, weights: Weights, tokens: Tensor, layout: Layout, keys: Keys | None
    ) -> Tensor:
        return self._apply_layers(weights, tokens, None, layout, keys)

    def forward_substituted(
        self, weights: Weights, tokens: Tensor, substitutes: Tensor, layout: Layout
    ) -> Tensor:
        return self._apply_layers(weights, tokens, substitutes, layout, None)

    def _apply_layers(
        self,
        weights: Weights,
        tokens: Tensor,
        substitutes: Tensor | None,
        layout: Layout,
        keys: Keys | None,
    ) -> Tensor:
        _, batch, length, _ = tokens.shape
        if length > layout.length:
            raise ValueError(f"mlp accepts at most {layout.length} tokens, got {length}")
        layers = Layers(weights, length, self.dropout, keys)
        positions = torch.arange(layout.length, device=tokens.device)
        all_ends = positions[: length : layout.stride]
        # A hook may read the positions that the task ignores.
        ends = all_ends[-1:] if layout.reads_last_output_only and not is_observed() else all_ends

        def arrange(values: Tensor) -> Tensor:
            return pad(values, (0, 0, 0, layout.length - length)).movedim(1, -1)[..., None]

        x = torch.where(positions[:, None, None, None] <= ends, arrange(tokens), 0)
        if substitutes is not None:
            x = torch.where(positions[:, None, None, None] == ends, arrange(substitutes), x)
        x = x.flatten(3).flatten(1, 2)  # (runs, tokens x inputs, batch x output positions)
        for name in map(str, range(self.l)):
            x = ops.call_layer(name, ops.linear, x, *layers.get_affine(name)).relu()
            if keys is None or ends is all_ends:
                x = layers.apply_dropout(name, x)
            else:  # The omitted positions count in the indices of the draws.
                mask = layers.apply_dropout(name, x.new_ones(len(x), self.m, batch * len(all_ends)))
                x = x * mask.unflatten(2, (batch, -1))[..., -1]
        return layers.read_out(x, batch)

    def flops(self, layout: Layout) -> int:
        return 6 * _count_outputs(layout) * self.n_parameters(layout)

    def activations(self, layout: Layout) -> int:
        return _count_outputs(layout) * (2 * layout.length * layout.inputs + 4 * self.l * self.m)


def _count_outputs(layout: Layout) -> int:
    return 1 if layout.reads_last_output_only else -(-layout.length // layout.stride)
