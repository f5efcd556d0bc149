"""Applies one `torch.nn.Module` with the weights of each run: in a loop, or through `vmap`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trainables.keys import Keys
from trainables.models.base import Weights
from trainables.ops.errors import raise_if_fatal

_TOLERANCE = 1e-2
"""Relative to a norm. It allows for the rounding of `precision: tf32`."""
_RECURRENT_FUNCTIONS = (torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh)

log = logging.getLogger(__name__)


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore them afterwards."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _disable_library(library: Any) -> Iterator[None]:
    was_enabled, library.enabled = library.enabled, False
    try:
        yield
    finally:
        library.enabled = was_enabled


@contextmanager
def _select_kernels(module: nn.Module, tokens: Tensor, is_vectorized: bool) -> Iterator[None]:
    """Avoid the fused kernels that cannot be batched, or that do not give the same bits each time.

    cuDNN's recurrent layers also move the weights, and have no gradient in evaluation mode.
    """
    is_recurrent = any(isinstance(child, nn.RNNBase) for child in module.modules())
    with ExitStack() as stack:
        if tokens.is_cuda:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if is_recurrent and (tokens.is_cuda or is_vectorized):
            library = torch.backends.cudnn if tokens.is_cuda else torch.backends.mkldnn
            stack.enter_context(_disable_library(library))
        yield


def get_trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def apply_in_loop(
    module: nn.Module, weights: Weights, tokens: Tensor, keys: Keys | None = None
) -> Tensor:
    """Apply the module to one run at a time. `keys` seed torch's generator, for dropout."""
    outputs, runs = [], zip(*(value.unbind() for value in weights.values()), strict=True)
    with _select_kernels(module, tokens, is_vectorized=False):
        for run, values in enumerate(runs):
            with nullcontext() if keys is None else use_seed(int(keys.bits[run]), tokens.device):
                run_weights = dict(zip(weights, values, strict=True))
                outputs.append(functional_call(module, run_weights, tokens[run]))
    return torch.stack(outputs)


class _DecomposeRecurrence(TorchFunctionMode):
    """Replaces recurrent layers, which have no batching rule, with their elementary operations.

    Any mode also disables the inference-only path of `nn.TransformerEncoderLayer`, which `vmap`
    would select, because a batched tensor does not report `requires_grad`.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RECURRENT_FUNCTIONS:
            func = getattr(torch.ops.aten, func.__name__).input.decompose
        return func(*args, **kwargs or {})


def apply_vectorized(module: nn.Module, weights: Weights, tokens: Tensor) -> Tensor:
    """Apply the module to all runs at once. It raises if the module draws random numbers."""
    with warnings.catch_warnings(), _select_kernels(module, tokens, True), _DecomposeRecurrence():
        # Only an operation without a batching rule is looped over, which beats looping over all.
        warnings.filterwarnings("ignore", "There is a performance drop")
        return vmap(partial(functional_call, module))(dict(weights), tokens)


def can_vectorize(module: nn.Module, tokens: Tensor) -> bool:
    """Return whether `apply_vectorized` gives the outputs and gradients of `apply_in_loop`.

    `module` must be discarded afterwards: it may have cached a tensor that is invalid outside
    `vmap`. The loop runs last in order to detect that.
    """
    keys, weights = Keys.from_seeds(range(len(tokens)), tokens.device), {}
    for name, value in get_trainable_parameters(module).items():
        noise = 0.02 * keys.fork(name).normal(*value.shape)
        weights[name] = (value.detach() + noise).requires_grad_()
    results = []
    try:
        with torch.enable_grad(), torch.autocast(tokens.device.type, enabled=False):
            for apply in (apply_vectorized, apply_in_loop):
                outputs = apply(module, weights, tokens)
                loss = outputs.sin().sum()
                grads = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
                results.append([outputs, *grads])
    except Exception as error:  # If the loop fails on a new module too, training reports that.
        raise_if_fatal(error)
        log.debug("%s is not vectorized.", type(module).__name__, exc_info=True)
        return False
    # A gradient that is 0 in exact arithmetic, such as that of a key's bias, is all rounding error.
    floor = 1e-4 * max(expected.norm() for expected in results[1][1:])
    pairs = zip(*results, strict=True)
    return all((a - b).norm() <= _TOLERANCE * (b.norm() + floor) for a, b in pairs)
