"""The script that starts the embedded Ray and prints its address. `embedded.py` runs it.

It kills Ray's processes when standard input has data or closes, which happens even if the driver is
killed. Ray's agents would otherwise take a minute to exit.
"""

import json
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

_WORKER_MODULES = ("orchestrator.cluster.worker_preload",)
_STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP
"""Blocked, also in the processes that Ray starts. A scheduler signals every process of a job, and
a driver that stops would wait a minute for a Ray that has already exited, and then crash."""


def _kill_all_processes() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    os.killpg(0, signal.SIGKILL)  # This script leads the group, which includes any orphans.


def _kill_after_driver_exit() -> None:
    os.read(sys.stdin.fileno(), 1)
    _kill_all_processes()


def _run_node() -> None:
    address_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray's daemons inherit standard output.

    import ray

    with patch.dict(os.environ):  # Importing the package restores the user's HOME.
        from orchestrator.cluster import compat, fork_server

    options = json.loads(sys.argv[1])
    socket_path = Path(options["_temp_dir"]).with_name(f"fork-{os.getpid()}")
    fork_server.start_fork_server(socket_path, _WORKER_MODULES)
    with compat.omit_dashboard_processes():
        ray.init("local", include_dashboard=False, log_to_driver=False, **options)
    print(ray.get_runtime_context().gcs_address, file=address_pipe, flush=True)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    watcher = threading.Thread(target=_kill_after_driver_exit, daemon=True)
    watcher.start()
    try:
        _run_node()
        watcher.join()
    except BaseException:
        traceback.print_exc()
    _kill_all_processes()
