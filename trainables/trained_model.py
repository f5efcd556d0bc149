"""One cell's weights as a `torch.nn.Module` with named submodules."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainables.cell import Cell
from trainables.models.base import Weights
from trainables.models.module import ModuleModel
from trainables.ops.backend import REFERENCE, Backend
from trainables.ops.hooks import Layer, observe_layers
from trainables.ops.precision import use_fp32
from trainables.ops.torch_state import use_default_numerics

_current_call: ContextVar[tuple[object, Layer | None]] = ContextVar("call", default=(None, None))


class NamedLayer(nn.Module):
    """Holds one layer's parameters and hooks. Only the model's own forward pass can call it."""

    def forward(self, x: Tensor) -> Tensor:
        layer, function = _current_call.get()
        if layer is not self or function is None:
            raise RuntimeError("a layer runs only within its model; register a forward hook on it")
        return function(x)


def _get_layer(parent: Any, path: list[str]) -> Any:
    """Return a submodule, and create it at first use. `getattr` would also find `cell`."""
    for name in path:
        if name not in parent._modules:
            parent._modules[name] = NamedLayer()
        parent = parent._modules[name]
    return parent


def _call_child(parent: nn.Module, batch: int, name: str, function: Layer, x: Tensor) -> Tensor:
    """Call `function` through a submodule, whose hooks see the batch first and channels last."""

    def to_module_axes(y: Tensor) -> Tensor:
        return (y[0].mT if x.dim() == 3 else y[0]).unflatten(0, (batch, -1))

    def to_pack_axes(y: Tensor) -> Tensor:
        return (y.flatten(0, 1).mT if x.dim() == 3 else y.flatten(0, 1))[None]

    layer = _get_layer(parent, name.split("."))
    token = _current_call.set((layer, lambda y: to_module_axes(function(to_pack_axes(y)))))
    try:
        with observe_layers(partial(_call_child, layer, batch)):
            return to_pack_axes(layer(to_module_axes(x)))
    finally:
        _current_call.reset(token)


class TrainedModel(nn.Module):
    """One cell's model. It maps (batch, length, inputs) to (batch, output positions, outputs).

    It runs the reference operations, which support `torch.func` and higher derivatives. Of torch's
    global state, only the grad mode affects it.
    """

    def __init__(self, cell: Cell, weights: Weights) -> None:
        super().__init__()
        model, layout = cell.model, cell.task.layout
        self.cell, self.names = cell, list(model.shapes(layout))
        sample = weights[self.names[0]]
        if isinstance(model, ModuleModel):
            module = model.build_template(layout).to(sample.device)
            for name in self.names:
                module.get_parameter(name).data = weights[name].detach()
            # Sharing its registries gives the module's parameters and children their own names.
            registries = ("_parameters", "_modules", "_buffers", "_non_persistent_buffers_set")
            vars(self).update({key: vars(module)[key] for key in registries}, _inner=module.eval())
        else:
            for name in self.names:
                *path, key = name.split(".")
                _get_layer(self, path)._parameters[key] = nn.Parameter(weights[name].detach())
            with torch.no_grad():  # This creates the layers that have no parameters.
                self(sample.new_zeros(1, layout.length, layout.inputs))
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def weights(self) -> Weights:
        parameters = dict(self.named_parameters(remove_duplicate=False))
        return {name: parameters[name] for name in self.names}

    def forward(self, tokens: Tensor) -> Tensor:
        layout, backend = self.cell.task.layout, Backend(REFERENCE, tokens.device.type)
        with (
            use_default_numerics(),
            use_fp32(tokens.device),
            backend.activate(),
            sdpa_kernel(SDPBackend.MATH),
        ):
            if (inner := vars(self).get("_inner")) is not None:
                return inner(tokens)[:, :: layout.stride]
            weights = {name: value[None] for name, value in self.weights.items()}
            with observe_layers(partial(_call_child, self, len(tokens))):
                return self.cell.model.forward(weights, tokens[None], layout, None)[0]
