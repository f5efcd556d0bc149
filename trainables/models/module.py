"""An adapter from a `torch.nn.Module` to `Model`."""

import functools
from abc import abstractmethod
from contextlib import suppress
from typing import Any

import torch
from pydantic import model_validator
from torch import Tensor, nn

from trainables.keys import Keys
from trainables.models.base import Depth, Model, Shapes, Weights
from trainables.models.vectorization import (
    apply_in_loop,
    apply_vectorized,
    can_vectorize,
    get_trainable_parameters,
    use_seed,
)
from trainables.ops.precision import restore_precision
from trainables.ops.substitution import SubstitutionMode
from trainables.settings import Size
from trainables.tasks.base import Layout, Task

__all__ = ["ModuleModel"]

_CPU = torch.device("cpu")


class ModuleModel(Model):
    """A model whose subclass defines only `build`.

    The module is in training mode only if the cell sets `dropout`. The runs of a pack are batched
    with `torch.func.vmap` if that reproduces the module's outputs and gradients, and else looped.
    """

    m: Size = 64
    l: Depth = 3
    h: Size = 2

    @model_validator(mode="before")
    @classmethod
    def _default_to_one_head(cls, values: Any) -> Any:
        """The module may have no heads, so the default `h` must not constrain `m`."""
        m, h = values.get("m", cls.model_fields["m"].default), cls.model_fields["h"].default
        return {"h": 1, **values} if type(m) is type(h) is int and m % h else values

    @abstractmethod
    def build(self, layout: Layout) -> nn.Module:
        """Build a new module. torch's global generator is seeded before each call.

        Args:
            layout: The task's input and output sizes.

        Returns:
            A module that maps (batch, length, inputs) to (batch, length, outputs) for any length
            up to `layout.length`. It must not update its buffers in training.
        """

    def build_template(self, layout: Layout) -> nn.Module:
        """Return a new module with the buffers and frozen parameters that all runs share."""
        with use_seed(0), restore_precision():
            return self.build(layout)

    def shapes(self, layout: Layout) -> Shapes:
        parameters = get_trainable_parameters(_build_template(self, layout, _CPU))
        return {name: tuple(value.shape) for name, value in parameters.items()}

    def initial_weights(self, layout: Layout, keys: Keys) -> Weights:
        runs = []
        for seed in keys.bits.tolist():
            with use_seed(seed), restore_precision():
                runs.append(get_trainable_parameters(self.build(layout)))
        stacked = {name: torch.stack([run[name] for run in runs]) for name in runs[0]}
        return {name: value.detach().to(keys.bits.device) for name, value in stacked.items()}

    def forward(
        self, weights: Weights, tokens: Tensor, layout: Layout, keys: Keys | None
    ) -> Tensor:
        module = _build_template(self, layout, tokens.device).train(keys is not None)
        if keys is None and len(tokens) > 1 and _probe_vectorization(self, layout, tokens.device):
            with suppress(Exception):  # At another length, the module may take another branch.
                return apply_vectorized(module, weights, tokens)[:, :, :: layout.stride]
        return apply_in_loop(module, weights, tokens, keys)[:, :, :: layout.stride]

    def forward_substituted(
        self, weights: Weights, tokens: Tensor, substitutes: Tensor, layout: Layout
    ) -> Tensor:
        if len(tokens) > 1:  # The probe is cached, and must not run in the mode.
            _probe_vectorization(self, layout, tokens.device)
        with SubstitutionMode(layout.stride):
            return super().forward_substituted(weights, tokens, substitutes, layout)

    def is_vectorized(self, layout: Layout) -> bool:
        # Under `vmap`, a run's dropout masks would depend on its position in the pack.
        return not self.dropout and _probe_vectorization(self, layout, _CPU)

    def activations(self, layout: Layout) -> int:
        return _measure_activations(self, layout)

    def check_fit(self, task: Task) -> None:
        """Validate the module by running it on random tokens.

        Args:
            task: The cell's task.

        Raises:
            ValueError: If the module raises, returns the wrong shape, updates its buffers, or is
                not causal although `task` needs a causal model.
        """
        layout = task.layout
        try:
            module = _build_template(self, layout, _CPU)
            buffers = [buffer.clone() for buffer in module.buffers()]
            with use_seed(0), torch.no_grad():
                tokens = torch.randn(2, layout.length, layout.inputs)
                module.train()(tokens)
                outputs, perturbed = module.eval()(tokens), tokens.clone()
                perturbed[:, layout.length // 2 :] += 10
                leak = (module(perturbed) - outputs)[:, : layout.length // 2].abs().sum()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{self.name} failed to build or run: {cause}") from error
        if outputs.shape != (expected := (2, layout.length, layout.outputs)):
            raise ValueError(f"{self.name} returns shape {tuple(outputs.shape)}, not {expected}")
        if not all(map(torch.equal, buffers, module.buffers())):
            cause = f"{self.name} changes its buffers in training, but buffers are not saved"
            raise ValueError(f"{cause}; remove stateful layers such as batch norm")
        if task.needs_causal_model and leak > 1e-4:
            raise self.not_causal()


@functools.lru_cache(maxsize=4)
def _build_template(model: ModuleModel, layout: Layout, device: torch.device) -> nn.Module:
    """Return the module whose code, buffers and frozen parameters all runs share."""
    return model.build_template(layout).to(device)


@functools.cache
def _probe_vectorization(model: ModuleModel, layout: Layout, device: torch.device) -> bool:
    tokens = Keys.from_seeds([0, 1], device).normal(2, layout.length, layout.inputs)
    return can_vectorize(model.build_template(layout).to(device).eval(), tokens)


@functools.cache
def _measure_activations(model: ModuleModel, layout: Layout) -> int:
    """Return the floats that autograd saves per prompt. `m` and `l` need not describe a module."""
    module, byte_counts = _build_template(model, layout, _CPU).train(bool(model.dropout)), {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            byte_counts[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    with use_seed(0), torch.enable_grad(), hooks:
        module(torch.randn(2, layout.length, layout.inputs))
    for parameter in module.parameters():
        byte_counts.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(byte_counts.values()) // (2 * 4)
