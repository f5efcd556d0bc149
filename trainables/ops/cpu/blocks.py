"""Whole residual blocks, each of which processes a tile from its input to its output."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trainables.ops.blocks import Residual
from trainables.ops.cpu.attention import record_attention
from trainables.ops.cpu.dense import BranchBackward, Epilogue, record_linear, record_mlp
from trainables.ops.cpu.dropout import MaskConfig, get_keys, get_mask_config, record_token_mask
from trainables.ops.cpu.elementwise import record_copy
from trainables.ops.cpu.norm import record_layer_norm
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.rotary import record_rotation
from trainables.ops.cpu.tiling import Backward, Parameter, TiledOperation, apply_tiled
from trainables.ops.operations import Dropout
from trainables.ops.reference import Affine

type Branch = Callable[..., tuple[View, BranchBackward]]


def _record_self_attention(
    program: Program,
    x: View,
    parameters: Sequence[Parameter],
    heads: int,
    length: int,
    causal: bool,
    dropout: MaskConfig | None,
    rotary: bool,
    epilogue: Epilogue,
) -> tuple[View, BranchBackward]:
    qkv, qkv_backward = record_linear(program, x, parameters[:2], is_saved=True)
    rotation_backward = record_rotation(program, qkv, (), heads, length)[1] if rotary else None
    options = heads, length, causal, dropout
    mixed, attention_backward = record_attention(program, qkv, parameters, *options)
    out, output_backward = record_linear(program, mixed, parameters[2:4], epilogue)

    def record_backward(d_out: View, addend: View | None = None) -> View:
        d_qkv = attention_backward(output_backward(d_out))
        return qkv_backward(rotation_backward(d_qkv) if rotation_backward else d_qkv, addend)

    return out, record_backward


def _record_residual(
    program: Program,
    x: View,
    parameters: Sequence[Parameter],
    eps: float,
    norm_first: bool,
    dropout: MaskConfig | None,
    total_token_count: int,
    record_branch: Branch,
    *options: Any,
) -> tuple[View, Backward]:
    """`parameters` are the norm's, the branch's, and then the keys of `dropout` if it is set."""
    norm, branch, mask = parameters[:2], parameters[2 : -1 if dropout else None], None
    if dropout:
        mask = record_token_mask(program, x, parameters, dropout, total_token_count)
    y = x
    if norm_first:
        y, norm_backward = record_layer_norm(program, x, norm, eps, is_saved=True)
    out, branch_backward = record_branch(program, y, branch, *options, Epilogue(mask, x))
    if out.row_count != x.row_count:
        raise ValueError(f"the branch has {out.row_count} outputs; expected {x.row_count}")
    if not norm_first:
        out, norm_backward = record_layer_norm(program, out, norm, eps)

    def record_backward(d_out: View) -> View:
        d_update = d_sum = d_out if norm_first else norm_backward(d_out)
        if mask:
            d_update = record_copy(program, program.allocate(x.row_count), d_sum, mask)
        if norm_first:
            return norm_backward(branch_backward(d_update), d_sum)
        return branch_backward(d_update, d_sum)

    return out, record_backward


def _apply_residual(
    x: Tensor, residual: Residual, branch: TiledOperation, *parameters: Tensor
) -> Tensor:
    config = residual.eps, residual.norm_first, get_mask_config(residual.dropout), x.shape[2]
    operation = branch._replace(
        record=_record_residual,
        options=(*config, branch.record, *branch.options),
        saves_input=not residual.norm_first,
    )
    return apply_tiled(operation, x, *residual.norm, *parameters, *get_keys(residual.dropout))


def attention_block(
    x: Tensor,
    residual: Residual,
    qkv: Affine,
    output: Affine,
    heads: int,
    length: int,
    causal: bool,
    dropout: Dropout | None,
    rotary: bool = False,
) -> Tensor:
    options = heads, length, causal, get_mask_config(dropout), rotary
    branch = TiledOperation(_record_self_attention, options, length, 3 * x.shape[1] * length)
    return _apply_residual(x, residual, branch, *qkv, *output, *get_keys(dropout))


def mlp_block(x: Tensor, residual: Residual, first: Affine, second: Affine, tanh: bool) -> Tensor:
    return _apply_residual(x, residual, TiledOperation(record_mlp, (tanh,)), *first, *second)
