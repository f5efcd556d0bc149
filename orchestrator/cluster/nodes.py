"""Runs tasks on given nodes, and gives them store access. It avoids torch's slow import."""

import os
import pickle
import socket
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from orchestrator.cluster import host
from orchestrator.errors import StoreError, SweepError, UsageError
from orchestrator.store.filesystem import Store
from orchestrator.store.lease import LEASE

TASK_TIMEOUT_SECONDS = 30.0
WORKER_START_TIMEOUT_SECONDS = 120.0
STORE_REMEDY = (
    "Set --results to a directory that every node mounts at one path, or a URI like "
    "s3://bucket/name."
)
_NODE_ID_LABEL = "ray.io/node-id"


def select_node(node_id: str) -> dict[str, str]:
    return {_NODE_ID_LABEL: node_id}


def exclude_nodes(node_ids: Collection[str]) -> dict[str, str]:
    return {_NODE_ID_LABEL: f"!in({','.join(sorted(node_ids))})"} if node_ids else {}


def list_worker_nodes() -> dict[str, str]:
    """Return the host name of each live node that has CPUs, by id."""
    nodes = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}


def run_on_nodes(
    node_ids: Sequence[str], timeout: float, remote: Any, *arguments: object
) -> dict[str, Any]:
    """Run the Ray function `remote` on each node. Omit results that time out or crash."""
    tasks = {remote.options(label_selector=select_node(i)).remote(*arguments): i for i in node_ids}
    finished, timed_out = ray.wait(list(tasks), num_returns=len(tasks), timeout=timeout)
    for task in timed_out:
        ray.cancel(task)
    results = {}
    for task in finished:
        try:
            results[tasks[task]] = ray.get(task)
        except ray.exceptions.RayTaskError as error:
            raise SweepError(describe_setup_error(error.traceback_str, "a node")) from None
        except ray.exceptions.RayError:
            continue
    return results


def describe_setup_error(traceback: str, node: str | None = None) -> str:
    return (
        f"{node or describe_current_node()} cannot load the sweep's code. Every node needs this "
        f"version of iclsweep, and the libraries that the plug-ins import.\n{traceback.rstrip()}"
    )


@ray.remote(num_cpus=0)
def _do_nothing() -> None:
    pass


def require_workers_start() -> None:
    """Raise if a node cannot start a worker process. Ray would retry without limit."""
    node_ids = list(list_worker_nodes())
    responses = run_on_nodes(node_ids, WORKER_START_TIMEOUT_SECONDS, _do_nothing)
    for node_id, host_name in list_worker_nodes().items():
        if node_id in node_ids and node_id not in responses:
            session = ray.get_runtime_context()
            log_path = Path(session.get_temp_dir(), session.get_session_name(), "logs/raylet.err")
            advice = f"{host.describe_start_failure()} " if node_id == session.get_node_id() else ""
            raise SweepError(
                f"Ray started no worker process on node {host_name} in "
                f"{WORKER_START_TIMEOUT_SECONDS:g} s. {advice}See {log_path} on that node."
            )


_S3_VARIABLES = [
    f"AWS_{name}"
    for name in (
        *("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE"),
        *("ENDPOINT_URL", "ENDPOINT_URL_S3", "REGION", "DEFAULT_REGION", "EC2_METADATA_DISABLED"),
        *("REQUEST_CHECKSUM_CALCULATION", "RESPONSE_CHECKSUM_VALIDATION"),
    )
]
"""Excludes the variables that name a node's own role or token file."""


class StoreHandle:
    """A store with the driver's credentials and umask, which `open` gives to a worker.

    It is passed as an argument, because Ray logs runtime environments.
    """

    def __init__(self, store: Store) -> None:
        names = _S3_VARIABLES if store.filesystem.type_name == "s3" else ()
        self._variables = {name: os.environ[name] for name in names if name in os.environ}
        self._pickled_store = pickle.dumps(store)  # Arrow reads the variables on unpickling.
        self._umask = host.read_umask()

    def open(self) -> Store:
        os.environ.update(self._variables)
        os.umask(self._umask)
        store: Store = pickle.loads(self._pickled_store)
        return store


def describe_current_node() -> str:
    return f"node {socket.gethostname()} ({ray.util.get_node_ip_address()})"


def check_store_access(store: Store) -> str | None:
    """Return an error message if this node cannot read the driver's lease, or else None."""
    try:
        store.verify_lease()
    except StoreError as error:
        if store.is_local and not store.exists(LEASE):
            return f"{describe_current_node()} does not share the directory {store}. {STORE_REMEDY}"
        return f"{describe_current_node()} cannot use the store: {error}"
    return None


@ray.remote(num_cpus=0)
def _check_remote_access(handle: StoreHandle) -> str | None:
    return check_store_access(handle.open())


def require_shared_store(store: Store) -> None:
    """Raise if a current node cannot access `store`. A later node's first trial checks it."""
    driver_node_id = ray.get_runtime_context().get_node_id()
    node_ids = [node_id for node_id in list_worker_nodes() if node_id != driver_node_id]
    handle = StoreHandle(replace(store, retry_timeout=0.0))
    for error in run_on_nodes(
        node_ids, TASK_TIMEOUT_SECONDS, _check_remote_access, handle
    ).values():
        if error:
            raise UsageError(error)
