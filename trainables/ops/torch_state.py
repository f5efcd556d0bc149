"""Makes a computation independent of the global state that its caller has given torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from trainables.shared_context import SharedContext


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    default: Any

    @staticmethod
    def from_attribute(owner: object, name: str, default: Any) -> "_Setting":
        return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), default)

    def override(self, stack: ExitStack) -> None:
        """Write the default until `stack` closes, unless the setting has that value."""
        if (original := self.read()) != self.default:
            self.write(self.default)
            stack.callback(self.write, original)


def _read_determinism() -> tuple[bool, bool]:
    is_enabled = torch.are_deterministic_algorithms_enabled()
    return is_enabled, torch.is_deterministic_algorithms_warn_only_enabled()


def _write_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _is_flushing_denormals() -> bool:
    """Torch has no getter for this flag of the processor."""
    return sys.float_info.min / 2 == 0


_cuda: Any = torch.backends.cuda
_PROCESS_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(_read_determinism, _write_determinism, (False, False)),
    _Setting.from_attribute(torch.backends.mkldnn, "enabled", True),
    _Setting.from_attribute(torch.backends.cudnn, "enabled", True),
    _Setting.from_attribute(torch.backends.cudnn, "benchmark", False),
    *(  # These select the kernel of `scaled_dot_product_attention`, also on a CPU.
        _Setting(getattr(_cuda, f"{name}_sdp_enabled"), getattr(_cuda, f"enable_{name}_sdp"), True)
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
)
_DENORMAL_FLUSHING = _Setting(_is_flushing_denormals, torch.set_flush_denormal, False)


def _override_process_settings(stack: ExitStack) -> None:
    for setting in _PROCESS_SETTINGS:
        setting.override(stack)


_process_defaults = SharedContext(_override_process_settings)


@contextmanager
def use_default_numerics() -> Iterator[None]:
    """Use torch's default dtype, device and choice of kernels, without autocast.

    The grad mode is unchanged. `precision.py` sets the precision of matrix products.
    """
    with _process_defaults, ExitStack() as stack:
        _DENORMAL_FLUSHING.override(stack)
        if torch.get_default_device().type != "cpu":  # The context slows every operation.
            stack.enter_context(torch.device("cpu"))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Use the default numerics and autograd modes, and restore the CPU's generator on exit."""
    with (
        use_default_numerics(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.random.fork_rng(devices=[]),
    ):
        yield
