"""Connects to the caller's Ray, the cluster at RAY_ADDRESS, or a new embedded Ray."""

import faulthandler
import logging
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import ray

from orchestrator.cluster import compat, host
from orchestrator.cluster.embedded import EmbeddedRay
from orchestrator.errors import SweepError, UsageError

_CONNECT_TIMEOUT_SECONDS = 5
_RAY_VARIABLE_PREFIXES = "RAY_", "TUNE_", "PYTHONBREAKPOINT"
_connection_lock = threading.RLock()
"""A process has one connection to Ray, so sweeps on several threads take turns."""

log = logging.getLogger(__name__)


@contextmanager
def override_ray_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and on exit restore them and those that Ray and Tune have set."""

    def select_variables() -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if k.startswith(_RAY_VARIABLE_PREFIXES)}

    previous = select_variables()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in select_variables().keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


def get_cluster_address() -> str | None:
    """Return RAY_ADDRESS, which Ray also sets inside a job, if a driver can connect to it."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if address.startswith(("http://", "https://")):
        log.warning(
            "RAY_ADDRESS is a dashboard's URL, which only `ray job` uses, so this machine does the "
            "work. To use that cluster, run `ray job submit -- iclsweep run GRID`."
        )
        return None
    if "://" in address:
        raise UsageError(
            f"RAY_ADDRESS={address} is for Ray Client, which cannot drive a sweep. Use "
            "`ray job submit -- iclsweep run GRID`, or unset RAY_ADDRESS to train on this machine."
        )
    return None if address in ("", "local") else address


def _connect_to_address(address: str) -> None:
    host_name, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and host_name not in ("localhost", ""):  # Ray retries for minutes.
            endpoint = host_name.strip("[]"), port
            socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
        compat.init_driver(address, is_embedded=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise SweepError(
            f"cannot use the cluster at RAY_ADDRESS={address}: {str(error).rstrip('.')}. Run the "
            "command on one of its nodes, with its token, or unset RAY_ADDRESS."
        ) from None


def _connect_to_embedded_node(address: str) -> None:
    try:
        compat.init_driver(address, is_embedded=True, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise SweepError(
            f"cannot connect to the embedded Ray: {cause}. {host.describe_start_failure()}"
        ) from None


@contextmanager
def connect_cluster(embedded: EmbeddedRay | None = None) -> Iterator[bool]:
    """Connect to Ray, unless the caller has, and yield whether it is an embedded one.

    `embedded` may have been launched already. It is stopped on exit.
    """
    with ExitStack() as stack:
        if not _connection_lock.acquire(blocking=False):
            log.warning("Waiting for the other sweep of this process to finish.")
            _connection_lock.acquire()
        stack.callback(_connection_lock.release)
        if ray.is_initialized():
            yield False
            return
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        stack.callback(compat.reload_token)
        if address := get_cluster_address():
            stack.enter_context(override_ray_variables({}))
            stack.callback(ray.shutdown)
            _connect_to_address(address)
        else:
            embedded = stack.enter_context(embedded or EmbeddedRay())
            node_address = embedded.wait_for_address()
            variables = {"RAY_AUTH_TOKEN": embedded.token, "RAY_ADDRESS": node_address}
            stack.enter_context(override_ray_variables(variables))
            stack.callback(ray.shutdown)
            compat.reload_token()
            _connect_to_embedded_node(node_address)
        yield address is None
