"""Every use of a private Ray API. Each has a test on a real cluster."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import set_kill_on_parent_death_linux
from ray._raylet import AuthenticationTokenLoader, setproctitle  # type: ignore[attr-defined]
from ray.job_config import JobConfig

__all__ = ["set_kill_on_parent_death_linux", "setproctitle"]

_STATIC_NODE_TYPE = re.compile(r"node_[0-9a-f]{56}")
"""Without an autoscaler, Ray's monitor gives each node a type of this form."""


def reload_token() -> None:
    """Discard the authentication token, which Ray otherwise reads once per process."""
    AuthenticationTokenLoader.instance().reset_cache()


class _IsolatedJobConfig(JobConfig):
    """Keeps the driver's working directory off the workers' `sys.path`, where it would be first."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


def init_driver(address: str, is_embedded: bool, **options: Any) -> None:
    """Call `ray.init` without its signal handlers, and with settings that Ray reads on import."""
    with (
        patch("ray._private.utils.set_sigterm_handler"),
        patch.multiple(
            ray_constants,
            RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
            RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,  # It would upload and reinstall the project.
            ENABLE_RAY_CLUSTER=ray_constants.ENABLE_RAY_CLUSTER and not is_embedded,
        ),
    ):
        ray.init(address, job_config=_IsolatedJobConfig(), **options)


def replace_worker_launcher(script: str) -> str:
    """Make the nodes that this process starts run `script` for a worker. Return Ray's script."""
    original = Path(ray.__file__).parent / "_private/workers" / ray_constants.SETUP_WORKER_FILENAME
    ray_constants.SETUP_WORKER_FILENAME = script
    return str(original)


@contextmanager
def omit_dashboard_processes() -> Iterator[None]:
    """Start no API server or autoscaler, and a minimal agent. `include_dashboard` retains them."""
    with (
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextmanager
def patch_tune() -> Iterator[None]:
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import RayActorError, RayTaskError
    from ray.tune.execution import class_cache
    from ray.tune.execution.tune_controller import TuneController

    original_handler, original_step = RayActorManager._actor_task_failed, TuneController.step

    def handle_task_failure(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        """Tune would abort every trial when Ray's memory monitor kills one of them."""
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=str(exception))
        original_handler(manager, tracked_actor_task, exception)

    def run_step(controller: Any) -> None:
        """After Ctrl-C, Tune would leave its trials' resources reserved until Ray disconnects."""
        try:
            original_step(controller)
        except KeyboardInterrupt:
            controller._actor_manager.cleanup()
            raise

    # Tune copies these variables into each trial's runtime environment, and so into Ray's logs.
    variables = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    with (
        patch.object(class_cache, "ENV_VARS_TO_PROPAGATE", variables),
        patch.object(RayActorManager, "_actor_task_failed", handle_task_failure),
        patch.object(TuneController, "step", run_step),
        patch("ray.tune.tune._setup_signal_catching", threading.Event),
    ):
        yield


class AutoscalerStatus(NamedTuple):
    version: float
    """Changes with each of the autoscaler's updates, and is 0 before the first."""
    is_launching: bool = False
    launch_error: str = ""


def read_autoscaler_status() -> AutoscalerStatus | None:
    """Return the state that `ray status` prints, or None if there is known to be no autoscaler."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import autoscaler_pb2
    from ray.experimental import internal_kv

    if is_autoscaler_v2(fetch_from_server=True):
        reply = internal_kv.internal_kv_get_gcs_client().get_cluster_status()
        state = autoscaler_pb2.GetClusterStatusReply.FromString(reply).autoscaling_state  # type: ignore[attr-defined]
        return AutoscalerStatus(
            state.last_seen_cluster_resource_state_version,
            bool(state.pending_instance_requests or state.pending_instances),
            next((request.reason for request in state.failed_instance_requests), ""),
        )
    status = json.loads(
        internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    )
    if not (report := status.get("autoscaler_report")):
        return AutoscalerStatus(0)
    if any(map(_STATIC_NODE_TYPE.fullmatch, report["node_type_mapping"].values())):
        return None
    records = report["node_availability_summary"]["node_availabilities"].values()
    errors = (info["description"] for r in records if (info := r["unavailable_node_information"]))
    is_launching = bool(report["pending_nodes"] or report["pending_launches"])
    return AutoscalerStatus(status["time"], is_launching, next(errors, ""))
