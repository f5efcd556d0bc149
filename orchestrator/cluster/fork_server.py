"""Imports the workers' libraries once, and forks each of a node's workers from that process.

A new interpreter would take seconds to import them. The server initialises no GPU and runs no
parallel operation, neither of which would survive a fork.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.cluster import compat, fork_client
from orchestrator.environment import restore_home

_LIBRARIES = "numpy.random", "torch", "ray.tune", "numba", "scipy.special"


def start_fork_server(socket_path: Path, modules: Sequence[str] = ()) -> None:
    """Start a server for the node that this process starts next. It also imports `modules`."""
    if sys.platform != "linux":  # macOS's system libraries do not support a fork without exec.
        return
    os.environ[fork_client.SOCKET_VARIABLE] = str(socket_path)
    os.environ[fork_client.LAUNCHER_VARIABLE] = compat.replace_worker_launcher(fork_client.__file__)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen(socket.SOMAXCONN)  # Clients wait in the backlog during the imports.
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *modules],
            # Ray would set the variable before a worker's imports. A trial overrides it.
            env={"OMP_NUM_THREADS": "1", **os.environ},
            stdin=listener.fileno(),
            preexec_fn=compat.set_kill_on_parent_death_linux,
        )


def _import_modules(names: Sequence[str]) -> None:
    # A head outlives edits to iclsweep, so its workers import the package themselves.
    for name in [name for name in sys.modules if name.partition(".")[0] == "orchestrator"]:
        del sys.modules[name]
    gc.disable()
    for name in names:
        importlib.import_module(name)
    gc.freeze()  # A collection in a worker would copy the pages of these objects.
    gc.enable()


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Return the client's connection in each new process. The server never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def _run_worker(connection: socket.socket) -> None:
    compat.set_kill_on_parent_death_linux()
    # As for a worker that Ray starts: it has its own group, and is the first choice of the kernel's
    # out-of-memory killer.
    os.setpgid(0, 0)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # Ray stops a worker with it.
    # Each worker would otherwise continue the same global random streams.
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    request = json.loads(connection.makefile().readline())
    os.environ.update(request["variables"])
    restore_home()
    sys.argv = request["command"]
    connection.sendall(b"\n")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as server_socket:
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        _import_modules([*_LIBRARIES, *sys.argv[1:]])
        client_connection = _fork_for_each_client(server_socket)
    _run_worker(client_connection)
