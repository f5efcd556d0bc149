"""The kernels and tile sizes that the tuner tries for an operation's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainables.ops.backend import Operation
from trainables.ops.cuda import chained_blocks
from trainables.ops.cuda.attention import attention
from trainables.ops.cuda.attention_block import AttentionBlockTiles, attention_block
from trainables.ops.cuda.dense import DenseTiles, linear, mlp
from trainables.ops.cuda.hashing import apply_dropout
from trainables.ops.cuda.loss import mean_squared_error
from trainables.ops.cuda.matmul import MatmulTiles
from trainables.ops.cuda.mlp_block import MlpBlockTiles, mlp_block
from trainables.ops.cuda.norm import NormTiles, layer_norm
from trainables.ops.cuda.positions import add_positions
from trainables.ops.cuda.rotary import rotate
from trainables.ops.cuda.short_attention_block import ShortAttentionTiles, short_attention_block
from trainables.ops.cuda.softmax import AttentionTiles
from trainables.ops.precision import get_precision

type Candidates = dict[str, Operation]
"""By label. The first fits the shared memory of every GPU from Ampere on."""

CHAINED = "chained"
MAX_FUSED_WIDTH = 64
_MAX_WIDTH_ALWAYS_FUSED = 32
"""Up to this width a fused block competes with the reference alone, which saves compilations."""
_MIN_WIDTH_FOR_MORE_TILES = 48
_MAX_FMA_HEAD_DIM = 8
_MAX_SHORT_LENGTH = 64
_MIN_CAPABILITY_FOR_PRODUCTS = 8, 0
"""Before Ampere, Triton does not use the tensor cores."""
_OPERATIONS_WITH_PRODUCTS = "attention", "attention_block", "linear", "mlp", "mlp_block"


def _bind_tiles(kernel: Operation, choices: Sequence[tuple[Any, ...]]) -> Candidates:
    return {repr(tiles): partial(kernel, tiles) for tiles in choices}


def _list_product_tiles(width: int) -> list[tuple[MatmulTiles, MatmulTiles]]:
    """Return pairs of tiles: for the products that give activations, and for those of weights."""
    small = MatmulTiles(64, 64, 32, 4, 3, "tf32")
    choices = [(small, small)]
    if width < _MIN_WIDTH_FOR_MORE_TILES:
        return choices
    if get_precision() == "fp32":
        square = MatmulTiles(64, 64, 64, 4, 2, "fp16", max_registers=168, adam="load")
        wide = MatmulTiles(64, 128, 32, 4, 3, "fp16", adam="skip")
        return [*choices, (square, square), (wide, small._replace(plane_type="fp16")), (wide, wide)]
    large = MatmulTiles(128, 128, 32, 8, 3, "tf32", max_registers=128, adam="skip")
    loading = small._replace(max_registers=128, adam="load")
    return [*choices, (large, small), (large, loading), (large, large)]


def _list_dense(kernel: Operation, weight: Tensor) -> Candidates:
    choices = []
    for tiles, gradient in _list_product_tiles(min(weight.shape[1:])):
        is_tf32 = tiles.plane_type == "tf32" and get_precision() != "bf16"
        choices.append(DenseTiles(tiles._replace(transposed=is_tf32), tiles, gradient))
    return _bind_tiles(kernel, choices)


def _list_attention_tiles(head_dim: int) -> list[AttentionTiles]:
    if head_dim <= _MAX_FMA_HEAD_DIM:
        return [AttentionTiles(256, 16, 8, "tf32", use_fma=True)]
    choices = [
        AttentionTiles(64, 32, 4, "tf32"),
        AttentionTiles(64, 64, 4, "fp16"),
        AttentionTiles(32, 32, 2, "fp16"),
    ]
    return choices if head_dim <= 256 else []


def _list_attention(qkv: Tensor, heads: int, *_: Any) -> Candidates:
    return _bind_tiles(attention, _list_attention_tiles(qkv.shape[1] // 3 // heads))


def _list_attention_block(
    x: Tensor, _residual: Any, _qkv: Any, _output: Any, heads: int, length: int, *options: Any
) -> Candidates:
    """The fused kernels have no rotary positions."""
    width, is_rotary = x.shape[1], any(options[2:])
    candidates: Candidates = {}
    if width <= MAX_FUSED_WIDTH and length <= _MAX_SHORT_LENGTH and not is_rotary:
        choices = [ShortAttentionTiles(4, "fp16"), ShortAttentionTiles(4, "tf32")]
        candidates |= _bind_tiles(short_attention_block, choices)
    if width > _MAX_WIDTH_ALWAYS_FUSED or is_rotary:
        return candidates | {CHAINED: chained_blocks.attention_block}
    tiles = AttentionBlockTiles(64, 64, _list_attention_tiles(width // heads)[0])
    return candidates | _bind_tiles(attention_block, [tiles])


def _list_mlp_block(x: Tensor, *_: Any) -> Candidates:
    choices = [
        MlpBlockTiles(32, 32, 4, "tf32"),
        MlpBlockTiles(64, 64, 4, "fp16"),
        MlpBlockTiles(16, 64, 2, "tf32"),
    ]
    candidates = _bind_tiles(mlp_block, choices if x.shape[1] <= MAX_FUSED_WIDTH else [])
    if x.shape[1] > _MAX_WIDTH_ALWAYS_FUSED:
        candidates[CHAINED] = chained_blocks.mlp_block
    return candidates


def _list_layer_norm(x: Tensor, *_: Any) -> Candidates:
    choices = [NormTiles(4096, 4)]
    if x.shape[1] > 64:
        choices.append(NormTiles(8192, 8))
    return _bind_tiles(layer_norm, choices if x.shape[1] <= 4096 else [])


def _list_mean_squared_error(predictions: Tensor, targets: Tensor) -> Candidates:
    return {"by run": mean_squared_error} if predictions.shape == targets.shape else {}


CANDIDATES: dict[str, Callable[..., Candidates]] = {
    "add_positions": lambda *_: {"tiled": add_positions},
    "apply_dropout": lambda *_: {"elementwise": apply_dropout},
    "attention": _list_attention,
    "attention_block": _list_attention_block,
    "layer_norm": _list_layer_norm,
    "linear": lambda *arguments: _list_dense(linear, arguments[1]),
    "mean_squared_error": _list_mean_squared_error,
    "mlp": lambda *arguments: _list_dense(mlp, arguments[1][0]),
    "mlp_block": _list_mlp_block,
    "rotate": lambda *_: {"elementwise": rotate},
}


def _supports_products(device: torch.device) -> bool:
    is_interpreted = device.type != "cuda"
    return (
        is_interpreted or torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY_FOR_PRODUCTS
    )


def list_candidates(name: str, arguments: tuple[Any, ...]) -> Candidates:
    if name in _OPERATIONS_WITH_PRODUCTS and not _supports_products(arguments[0].device):
        return {}
    return CANDIDATES[name](*arguments) if name in CANDIDATES else {}
