"""The initialisation and the layers that the built-in models share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainables import ops
from trainables.keys import Keys, hash_purpose
from trainables.models.base import Shapes, Weights


def build_linear_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def draw_normal_weights(shapes: Shapes, keys: Keys) -> dict[str, Tensor]:
    """Return weights from N(0, 0.02^2), zero biases and unit gains."""

    def draw_parameter(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith((".bias", ".gain")):
            fill = float(name.endswith(".gain"))
            return torch.full((*keys.bits.shape, *shape), fill, device=keys.bits.device)
        return 0.02 * keys.fork(name).normal(*shape)

    return {name: draw_parameter(name, shape) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Layers:
    """Named layers for one forward pass, on activations (runs, channels, batch x length)."""

    weights: Weights
    length: int
    dropout: float
    keys: Keys | None
    eps: float = 1e-5
    norm_first: bool = True

    def get_affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        return ops.call_layer(name, ops.linear, x, *self.get_affine(name))

    def _get_norm(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.gain"], self.weights[f"{name}.bias"]

    def _get_dropout(self, name: str) -> ops.Dropout | None:
        if self.keys is None:
            return None
        return ops.Dropout(self.keys.bits, hash_purpose(name), self.dropout)

    def _get_residual(self, name: str) -> ops.Residual:
        norm = self._get_norm(f"{name}_norm")
        return ops.Residual(norm, self.eps, self.norm_first, self._get_dropout(name))

    def normalize(self, name: str, x: Tensor) -> Tensor:
        return ops.call_layer(name, ops.layer_norm, x, *self._get_norm(name), self.eps)

    def apply_dropout(self, name: str, x: Tensor) -> Tensor:
        dropout = self._get_dropout(name)
        return dropout(x) if dropout else x

    def _add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        if self.length > table.shape[1]:
            cause = f"{self.length} tokens exceed the {table.shape[1]} learned positions"
            raise ValueError(f"{cause}; train with `positions: none` or `rotary`")
        return ops.add_positions(x, table, self.length)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self._apply_linear("read_in", tokens.flatten(1, 2).mT)
        table = self.weights.get("positions.weight")
        return x if table is None else ops.call_layer("positions", self._add_positions, x, table)

    def apply_attention_block(
        self, block: int, x: Tensor, heads: int, causal: bool, rotary: bool
    ) -> Tensor:
        residual = self._get_residual(f"{block}.attention")
        qkv, output = self.get_affine(f"{block}.qkv"), self.get_affine(f"{block}.attention_out")
        options = heads, self.length, causal, self._get_dropout(f"{block}.attention_weights")
        return ops.attention_block(x, residual, qkv, output, *options, rotary)

    def apply_mlp_block(self, block: int, x: Tensor, tanh: bool) -> Tensor:
        if f"{block}.mlp_in.weight" not in self.weights:
            return x
        mlp_in, mlp_out = self.get_affine(f"{block}.mlp_in"), self.get_affine(f"{block}.mlp_out")
        return ops.mlp_block(x, self._get_residual(f"{block}.mlp"), mlp_in, mlp_out, tanh)

    def select_output_positions(self, x: Tensor, stride: int) -> Tensor:
        return x if stride == 1 else ops.select_positions(x, self.length, stride)

    def read_out(self, x: Tensor, batch: int) -> Tensor:
        return self._apply_linear("read_out", x).mT.unflatten(1, (batch, -1))
