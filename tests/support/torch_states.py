"""Global states that a caller may have given torch."""

from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def read_torch_state():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
    )


@contextmanager
def use_unusual_torch_state():
    """Change every global setting, and assert that the body leaves them unchanged."""
    with ExitStack() as stack:
        for write, original, value in (
            (torch.set_default_dtype, torch.float32, torch.float64),
            (torch.set_default_device, None, "meta"),
            (torch.set_num_threads, torch.get_num_threads(), 3),
            (torch.set_flush_denormal, False, True),
        ):
            write(value)
            stack.callback(write, original)
        matmul = torch.backends.mkldnn.matmul
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "bf16"
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.autocast("cpu"))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.no_grad())
        state = read_torch_state()
        yield
        assert read_torch_state() == state
