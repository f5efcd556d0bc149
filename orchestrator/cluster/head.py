"""`make head` and `make stop-head`: a Ray head on loopback, with a token, in the background."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from orchestrator.cluster import host
from orchestrator.environment import PROJECT_ROOT_VARIABLE, build_ray_environment

STATE_DIRECTORY = Path(".ray-head")
_NODE_SCRIPT = Path(__file__).with_name("head_node.py")
_START_TIMEOUT_SECONDS = 120

app = typer.Typer(add_completion=False)


def _find_head_process() -> psutil.Process | None:
    """Return the running head, if any. The start time guards against a reused pid."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        pid, start_time = (STATE_DIRECTORY / "process").read_text().split()
        process = psutil.Process(int(pid))
        if abs(process.create_time() - float(start_time)) < 5 and process.status() != "zombie":
            return process
    return None


@app.command("start", context_settings={"ignore_unknown_options": True})
def start_head(ray_options: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Start the head, passing the options to `ray start`, and wait until it accepts jobs."""
    if _find_head_process():
        print("The head is already running. `make stop-head` stops it.")
        return
    stop_head()  # It removes what a killed head has left.
    STATE_DIRECTORY.mkdir(exist_ok=True)
    log_path, bin_directory = STATE_DIRECTORY / "log", Path(sys.executable).parent
    directory = Path(tempfile.mkdtemp(prefix="iclsweep-head-", dir=host.find_temp_parent()))
    (STATE_DIRECTORY / "directory").write_text(str(directory))
    python = host.link_python(directory / "python"), "-P"
    limits = {"num-cpus": host.count_usable_cores(), "memory": host.get_usable_memory_bytes()}
    # Of two equal options, the later one applies.
    options = [*(f"--{name}={value}" for name, value in limits.items()), *(ray_options or ())]
    token_command = *python, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"
    subprocess.run(token_command, check=True, capture_output=True)
    variables = {
        "RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray" / "auth_token"),
        **build_ray_environment(STATE_DIRECTORY.resolve()),
        "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
        "RAY_TMPDIR": str(directory.parent),
        "PYTHONUNBUFFERED": "1",
        PROJECT_ROOT_VARIABLE: str(Path.cwd()),
    }
    ray = *python, str(_NODE_SCRIPT), str(directory / "fork")
    with log_path.open("w") as output:
        head = psutil.Popen(
            [*ray, "start", "--head", "--block", "--include-dashboard=true", *options],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    (STATE_DIRECTORY / "process").write_text(f"{head.pid} {head.create_time()}")
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while "Ray runtime started" not in log_path.read_text():
        if head.poll() is not None or time.monotonic() > deadline:
            stop_head()
            sys.exit(f"The head did not start. {host.describe_load()}\n{log_path.read_text()}")
        time.sleep(0.2)
    print(
        "The head is running, with its dashboard at http://127.0.0.1:8265\n"
        "  source .venv/bin/activate\n"
        "  ray job submit grids/quickstart.yaml\n"
        "  ray get-auth-token    # the dashboard requires this token\n"
        "  make stop-head"
    )


@app.command("stop")
def stop_head() -> None:
    """Stop only this head. `ray stop` would stop every Ray process on the machine."""
    if head := _find_head_process():
        processes = [head, *head.children(recursive=True)]
        head.terminate()
        psutil.wait_procs([head], timeout=5)
        for process in processes:  # Ray's agents would take a minute to exit.
            with suppress(psutil.NoSuchProcess):
                process.kill()
    (STATE_DIRECTORY / "process").unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree((STATE_DIRECTORY / "directory").read_text())


if __name__ == "__main__":
    app()
