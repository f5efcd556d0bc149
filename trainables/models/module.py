"""An adapter from a `torch.nn.Module` to `Model`."""

import functools
import logging
from abc import abstractmethod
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
from trainables.ops.errors import raise_if_fatal
from trainables.ops.precision import restore_precision
from trainables.ops.substitution import SubstitutionMode
from trainables.settings import Size
from trainables.tasks.base import Layout, Task

__all__ = ["ModuleModel"]

_CPU = torch.device("cpu")

log = logging.getLogger(__name__)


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
        parameters = get_trainable_parameters(_get_template(self, layout, _CPU))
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
        module = _get_template(self, layout, tokens.device).train(keys is not None)
        if keys is None and len(tokens) > 1 and self.is_vectorized_on(layout, tokens.device):
            try:
                return apply_vectorized(module, weights, tokens)[:, :, :: layout.stride]
            except Exception as error:  # At another length, the module may take another branch.
                raise_if_fatal(error)
                log.debug("%s is looped over for this input.", self.name, exc_info=True)
        return apply_in_loop(module, weights, tokens, keys)[:, :, :: layout.stride]

    def forward_substituted(
        self, weights: Weights, tokens: Tensor, substitutes: Tensor, layout: Layout
    ) -> Tensor:
        if len(tokens) > 1:  # The probe is cached, and must not run in the mode.
            self.is_vectorized_on(layout, tokens.device)
        with SubstitutionMode(layout.stride):
            return super().forward_substituted(weights, tokens, substitutes, layout)

    def is_vectorized(self, layout: Layout, on_gpu: bool = False) -> bool:
        # Under `vmap`, a run's dropout masks would depend on its position in the pack.
        return not self.dropout and _should_vectorize(self, layout, _CPU, on_gpu)

    def is_vectorized_on(self, layout: Layout, device: torch.device) -> bool:
        """Return whether the runs are batched on `device`, if they have no dropout."""
        return _should_vectorize(self, layout, device, device.type == "cuda")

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
            module = _get_template(self, layout, _CPU)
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


def _get_template(model: ModuleModel, layout: Layout, device: torch.device) -> nn.Module:
    """Return the module whose code, buffers and frozen parameters all runs share."""
    if device.type == "cpu":
        return _build_cpu_template(model, layout)
    return _build_gpu_template(model, layout, device)


@functools.lru_cache(maxsize=4)
def _build_cpu_template(model: ModuleModel, layout: Layout) -> nn.Module:
    return model.build_template(layout)


@functools.cache  # Unbounded, because a CUDA graph holds the addresses of the buffers.
def _build_gpu_template(model: ModuleModel, layout: Layout, device: torch.device) -> nn.Module:
    return model.build_template(layout).to(device)


@functools.cache
def _should_vectorize(
    model: ModuleModel, layout: Layout, device: torch.device, on_gpu: bool
) -> bool:
    """Probe the module on `device`. The planner predicts the answer for a GPU on the CPU."""
    module = model.build_template(layout).to(device).eval()
    if not on_gpu and any(isinstance(child, nn.LSTM) for child in module.modules()):
        return False  # A loop over its fused CPU kernel is faster than its decomposition.
    tokens = Keys.from_seeds([0, 1], device).normal(2, layout.length, layout.inputs)
    return can_vectorize(module, tokens)


@functools.cache
def _measure_activations(model: ModuleModel, layout: Layout) -> int:
    """Return the floats that autograd saves per prompt. `m` and `l` need not describe a module."""
    module, byte_counts = _get_template(model, layout, _CPU).train(bool(model.dropout)), {}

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
