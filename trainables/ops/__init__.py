"""The operations that models are written in. Each runs on a backend's kernel where one applies."""

from trainables.ops.blocks import Residual, attention_block, mlp_block
from trainables.ops.hooks import call_layer
from trainables.ops.operations import (
    Dropout,
    adam_step,
    add_positions,
    apply_dropout,
    attention,
    draw_signed_uniform,
    hash_splitmix64,
    layer_norm,
    linear,
    linear_attention,
    mean_squared_error,
    mlp,
    rotate,
    select_positions,
    sum_gradients,
)
from trainables.ops.reference import AdamConfig

__all__ = [
    "AdamConfig",
    "Dropout",
    "Residual",
    "adam_step",
    "add_positions",
    "apply_dropout",
    "attention",
    "attention_block",
    "call_layer",
    "draw_signed_uniform",
    "hash_splitmix64",
    "layer_norm",
    "linear",
    "linear_attention",
    "mean_squared_error",
    "mlp",
    "mlp_block",
    "rotate",
    "select_positions",
    "sum_gradients",
]
