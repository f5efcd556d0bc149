"""Training steps to benchmark against: transformers models with `torch.optim.Adam`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from trainables.cell import Cell

Step = Callable[[], None]


def _build_model(cell: Cell, device: str) -> nn.Module:
    layout = cell.task.layout
    weights = {
        name: name.endswith(".gain") + 0.02 * torch.randn(shape)
        for name, shape in cell.model.shapes(layout).items()
    }
    return cell.model.to_transformers(layout, weights).to(device)


def _build_step(
    cell: Cell,
    forward: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    batch_shape: tuple[int, ...],
    device: str,
) -> Step:
    """Return a step that trains on Gaussian prompts of the cell's size, drawn by torch's RNG."""
    layout = cell.task.layout
    pool = torch.randn(16, layout.length, layout.inputs, device=device)

    def step() -> None:
        means = pool[torch.randint(len(pool), batch_shape, device=device)]
        outputs = forward(means + torch.randn_like(means))
        loss = nn.functional.mse_loss(outputs, means[..., :: layout.stride, : layout.outputs])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _build_adam(parameters: Iterable[Tensor], cell: Cell, fused: bool | None) -> torch.optim.Adam:
    return torch.optim.Adam(parameters, lr=cell.training.lr, fused=fused)


def build_eager_step(cell: Cell, device: str) -> Step:
    """Return the step of one eager model, as in a typical training script."""
    model = _build_model(cell, device)
    adam = _build_adam(model.parameters(), cell, fused=None)
    return _build_step(cell, model, adam, (cell.training.batch_size,), device)


def build_compiled_step(cell: Cell, device: str) -> Step:
    torch.compiler.reset()
    model = _build_model(cell, device)
    adam = _build_adam(model.parameters(), cell, fused=True)
    return _build_step(cell, torch.compile(model), adam, (cell.training.batch_size,), device)


def build_stacked_step(cell: Cell, device: str, run_count: int) -> Step:
    """Return the step of `run_count` models, batched with `torch.func.vmap`."""
    models = [_build_model(cell, device) for _ in range(run_count)]
    # Under vmap, the fused attention falls back to a loop over the models.
    models[0].get_submodule("backbone").set_attn_implementation("eager")  # type: ignore[operator]
    state = torch.func.stack_module_state(models)
    forward = torch.vmap(lambda *args: torch.func.functional_call(models[0], args[:2], args[2]))
    adam = _build_adam(state[0].values(), cell, fused=True)
    batch_shape = run_count, cell.training.batch_size
    return _build_step(cell, lambda x: forward(*state, x), adam, batch_shape, device)
