"""This process's cores, memory, umask and temporary directory. It does not import Ray."""

import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.errors import SweepError

_MAX_TEMP_PARENT_LENGTH = 18
"""The path of one of Ray's sockets is up to 85 characters longer, and may have 103."""
_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read_integer_variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def count_usable_cores() -> int:
    """Return the minimum of the CPU affinity, the cgroup's quota and the SLURM allocation."""
    from joblib import cpu_count  # Deferred: it is slow to import.

    core_count: int = cpu_count()
    return min(core_count, _read_integer_variable("SLURM_CPUS_ON_NODE") or core_count)


def _list_cgroup_memory_limits() -> list[int]:
    """Return the limits of this process's cgroup and its ancestors. Ray reads only the root's."""
    limits = []
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # v1 or v2.
            for path in (relative := Path(group.lstrip("/")), *relative.parents):
                with suppress(OSError, ValueError):  # The file is absent, or says `max`.
                    limits.append(int((_CGROUP_ROOT / controllers / path / file_name).read_text()))
    return limits


def get_usable_memory_bytes() -> int:
    """Return the minimum of the physical memory, the cgroup's limit and the SLURM allocation."""
    slurm_megabytes = _read_integer_variable("SLURM_MEM_PER_NODE") or (
        _read_integer_variable("SLURM_MEM_PER_CPU") * _read_integer_variable("SLURM_CPUS_ON_NODE")
    )
    limits = psutil.virtual_memory().total, slurm_megabytes * 2**20, *_list_cgroup_memory_limits()
    return min(filter(None, limits))


def read_umask() -> int:
    """Return the umask. `os.umask` changes it for other threads, so it is only the fallback."""
    with suppress(OSError):
        if match := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            return int(match[1], 8)
    os.umask(umask := os.umask(0o077))
    return umask


def describe_load() -> str:
    free_gibibytes = psutil.virtual_memory().available / 2**30
    return (
        f"This host's load average is {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores, with "
        f"{free_gibibytes:.1f} GiB of memory available."
    )


def describe_start_failure() -> str:
    """Return the likely cause of a timeout in Ray's start, and the remedy."""
    return (
        f"{describe_load()} Ray's start times out on an overloaded host: wait, or train without "
        "Ray with `iclsweep run --debug`."
    )


def _is_shell_safe(path: str) -> bool:
    return re.fullmatch(r"[\w@%+=:,./-]+", path, re.ASCII) is not None


def find_temp_parent() -> Path:
    """Return a writable directory whose path is short enough for Ray's Unix sockets."""
    configured = (os.environ.get(name, "") for name in ("RAY_TMPDIR", "TMPDIR"))
    for parent in (*configured, "/tmp", "/var/tmp", "/dev/shm"):
        is_short = len(parent) <= _MAX_TEMP_PARENT_LENGTH
        if parent.startswith("/") and is_short and _is_shell_safe(parent):
            with suppress(OSError), tempfile.TemporaryFile(dir=parent):
                return Path(parent)
    raise SweepError(
        "Ray needs a temporary directory, but /tmp is not writable. Set RAY_TMPDIR to a writable "
        f"directory whose path has at most {_MAX_TEMP_PARENT_LENGTH} characters and no spaces."
    )


def link_python(link: Path) -> str:
    """Return a path of this interpreter that needs no quoting: Ray passes it unquoted to a shell.

    If necessary, `link` is created, and points to the Python environment.
    """
    executable = Path(sys.executable)
    if _is_shell_safe(sys.executable) or not executable.is_relative_to(sys.prefix):
        return sys.executable
    link.symlink_to(sys.prefix)
    return str(link / executable.relative_to(sys.prefix))
