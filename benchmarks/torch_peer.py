"""The strongest PyTorch peer: a hand-packed model, torch.compile, fused Adam and a CUDA graph.

Its data are fixed, which favours it.
"""

import torch
from torch import Tensor
from torch.nn import functional
from workloads import TrainingLoop

from trainables.cell import Cell
from trainables.ops.graphs import capture_cuda_graph


def _forward(cell: Cell, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """Map (runs, batch x length, inputs) to (runs, batch x length, outputs)."""
    m, h, is_causal = cell.model.m, cell.model.h, cell.model.causal

    def linear(name: str, x: Tensor) -> Tensor:
        return torch.baddbmm(weights[f"{name}.bias"][:, None], x, weights[f"{name}.weight"].mT)

    def layer_norm(name: str, x: Tensor) -> Tensor:
        gain, bias = weights[f"{name}.gain"][:, None], weights[f"{name}.bias"][:, None]
        return functional.layer_norm(x, (m,)) * gain + bias

    def attention(block: int, x: Tensor) -> Tensor:
        qkv = linear(f"{block}.qkv", x).view(-1, cell.task.layout.length, 3, h, m // h)
        mixed = functional.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), is_causal=is_causal
        )
        return linear(f"{block}.attention_out", mixed.transpose(1, 2).reshape(x.shape))

    def mlp(block: int, x: Tensor) -> Tensor:
        hidden = linear(f"{block}.mlp_in", x)
        hidden = functional.gelu(hidden, approximate="tanh" if is_causal else "none")
        return linear(f"{block}.mlp_out", hidden)

    positions = weights["positions.weight"].repeat(1, cell.training.batch_size, 1)
    x = linear("read_in", tokens) + positions
    x = x if is_causal else layer_norm("norm", x)
    for block in range(cell.model.l):
        for branch in (attention, mlp):
            norm = f"{block}.{branch.__name__}_norm"
            if is_causal:
                x = x + branch(block, layer_norm(norm, x))
            else:
                x = layer_norm(norm, x + branch(block, x))
    return linear("read_out", layer_norm("norm", x) if is_causal else x)


def build_loop(runs: list[Cell], device: str) -> TrainingLoop:
    cell, layout, precision = runs[0], runs[0].task.layout, runs[0].training.precision
    torch.compiler.reset()
    torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    weights = {
        name: 0.02 * torch.randn(len(runs), *shape, device=device) + name.endswith(".gain")
        for name, shape in cell.model.shapes(layout).items()
    }
    parameters = [weight.requires_grad_() for weight in weights.values()]
    optimizer = torch.optim.Adam(parameters, lr=1e-4, fused=True, capturable=device == "cuda")
    token_count = cell.training.batch_size * layout.length
    tokens = torch.randn(len(runs), token_count, layout.inputs, device=device)

    @torch.compile
    def compute_loss() -> Tensor:
        with torch.autocast(device, torch.bfloat16, precision == "bf16", cache_enabled=False):
            errors = _forward(cell, weights, tokens).float() - tokens[..., :1]
        return errors.square().mean((1, 2)).sum()

    def train_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    train_step()
    if device != "cuda":
        return TrainingLoop(train_step)
    replay = capture_cuda_graph(train_step)
    # The graph does not own the weights and the moments, so the loop must refer to them.
    return TrainingLoop(lambda _owner=train_step: replay())
