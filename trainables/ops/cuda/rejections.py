"""Why a kernel is not used. A kernel that has made the GPU unusable is not launched again."""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton

from trainables.ops.errors import KernelFaultError, is_device_fault, raise_if_fatal

_logged: set[tuple[str, str]] = set()
"""The operations and labels whose failure this process has logged."""

log = logging.getLogger(__name__)


@functools.cache
def get_cache_directory(device: torch.device) -> Path:
    """One for each GPU model, version of the libraries and version of the operations' source."""
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{model} {torch.__version__} {triton.__version__}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return Path(triton.knobs.cache.dir, "iclsweep", digest.hexdigest()[:20])


def get_cache_path(device: torch.device, name: str, key: str, suffix: str) -> Path:
    digest = hashlib.sha256(key.encode()).hexdigest()[:20]
    return get_cache_directory(device) / f"{name}-{digest}{suffix}"


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def record_fault(name: str, label: str, device: torch.device) -> Iterator[None]:
    """Turn a device fault within the context into `KernelFaultError`, and save it in the cache."""
    _synchronize(device)  # An earlier fault is not this kernel's.
    try:
        yield
        _synchronize(device)
    except Exception as error:
        if isinstance(error, KernelFaultError) or not is_device_fault(error):
            raise
        path, cause = get_cache_path(device, name, label, ".fault"), str(error).partition("\n")[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(cause)
        raise KernelFaultError(f"the Triton kernel for {name} ({label}) failed: {cause}") from error


def try_kernel(
    name: str, label: str, device: torch.device, verify: Callable[[], object], faults: set[str]
) -> bool:
    """Return whether the kernel compiles, fits and agrees. If not, add the cause to `faults`.

    A kernel that only exceeds this GPU's resources has no fault.
    """
    path = get_cache_path(device, name, label, ".fault")
    try:
        with record_fault(name, label, device):
            if path.exists():
                raise ValueError(f"it failed in an earlier process: {path.read_text()}")
            verify()
    except triton.OutOfResources as error:
        log.debug("The Triton kernel for %s (%s) does not fit: %s", name, label, error)
        return False
    except Exception as error:
        raise_if_fatal(error)
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        faults.add(f"{name} ({label}): {cause}")
        if (name, label) not in _logged:
            _logged.add((name, label))
            log.warning("The Triton kernel for %s (%s) is not used. %s", name, label, cause)
        return False
    return True
