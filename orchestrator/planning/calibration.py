"""Caches this machine's measurements, for the time estimate of `plan`."""

import functools
import json
import logging
import socket
import statistics
from collections.abc import Mapping

from platformdirs import user_cache_path

from orchestrator.planning.cost_model import is_modelled
from orchestrator.planning.packing import PackSpec
from orchestrator.store.filesystem import Store
from trainables.cell import PackKey
from trainables.ops.backend import get_override
from trainables.settings import compute_digest

_COST_MODEL_VERSION = 4
"""Most measurements are relative to the cost model, so a change to it must increment this."""
_MIN_TRIAL_SECONDS = 2.0
_MAX_ENTRIES = 2000

log = logging.getLogger(__name__)


def _locate_cache() -> tuple[Store, str]:
    """Return the cache directory and file name. Hosts that share a HOME get separate files."""
    name = f"rates-{_COST_MODEL_VERSION}-{get_override() or 'auto'}-{socket.gethostname()}.json"
    return Store.from_location(user_cache_path("iclsweep")), name


def read_measurements() -> dict[str, float]:
    cache, file_name = _locate_cache()
    try:
        return dict(json.loads(cache.read(file_name)))
    except (OSError, ValueError):
        return {}


def save_measurements(measurements: Mapping[str, float]) -> None:
    """Add `measurements` to the cache, and drop the oldest ones if it is full."""
    others = [item for item in read_measurements().items() if item[0] not in measurements]
    content = json.dumps({**dict(others[-_MAX_ENTRIES:]), **measurements})
    cache, file_name = _locate_cache()
    try:
        cache.write(file_name, content.encode(), is_durable=False)
    except OSError as error:
        log.debug("Cannot write the calibration file %s: %s", file_name, error)


@functools.lru_cache(maxsize=4096)
def compute_shape_key(shape: PackKey, cpus: float, on_gpu: bool) -> str:
    """Return the key of the ratio of a shape's measured time to its modelled time."""
    task, model, *rest = shape
    digest = compute_digest([task.identity_digest, model.identity_digest, rest, float(cpus)])
    is_typical = cpus == 1 and is_modelled(shape)
    return f"{'gpu' if on_gpu else 'cpu' if is_typical else 'other'} {digest}"


def get_median_ratio(measurements: Mapping[str, float], on_gpu: bool) -> float | None:
    """Return the ratio to assume for a new shape, or None if this device has no measurement."""
    ratios = [v for key, v in measurements.items() if key.startswith("gpu" if on_gpu else "cpu")]
    return statistics.median(ratios) if ratios else None


def record_throughput(pack: PackSpec, fraction: float, seconds: float) -> None:
    """Record that a trial completed `fraction` of `pack` in `seconds`."""
    # The time of a trial that shares a GPU includes the other trials' time slices.
    is_shared = 0 < pack.gpu_fraction < 1 or pack.shared_trial
    if seconds < _MIN_TRIAL_SECONDS or not fraction or is_shared:
        return
    # Early stopping counts the skipped steps as completed. Scoring alone says nothing about steps.
    if pack.may_stop_early or not pack.segments[-1].steps:
        return
    key = compute_shape_key(pack.pack_key, pack.cpus, bool(pack.gpu_fraction))
    save_measurements({key: seconds / (fraction * pack.seconds)})
