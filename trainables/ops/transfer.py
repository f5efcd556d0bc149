"""Copies from the training device to the host that do not block the host."""

import torch
from torch import Tensor


class HostCopy:
    """Tensors as they are once the device has done the work queued so far."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [t.detach().to("cpu", non_blocking=True, copy=True) for t in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Tensor]:
        """Return the copies. Any thread may call this."""
        if self._event is not None:
            self._event.synchronize()
        return self._copies
