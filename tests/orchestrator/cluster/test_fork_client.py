import pytest
from ray._private.runtime_env.context import RuntimeEnvContext

from orchestrator.cluster.fork_client import build_request

COMMAND = ["ray/default_worker.py", "--node-id=1"]


def build_arguments(**context):
    option = f"--serialized-runtime-env-context={RuntimeEnvContext(**context).serialize()}"
    return [*COMMAND, "--language=PYTHON", option]


def test_request_has_the_worker_command_and_its_variables():
    request = build_request(build_arguments(env_vars={"PL_DISABLE_FORK": "1"}))
    assert request["command"] == COMMAND
    assert request["variables"]["PL_DISABLE_FORK"] == "1"


@pytest.mark.parametrize(
    "arguments",
    [
        build_arguments(env_vars={"PYTHONPATH": "uploaded"}),
        build_arguments(command_prefix=["cd", "uploaded", "&&"]),
        build_arguments(py_executable="uv run"),
        ["-m", "ray.util.client.server"],
    ],
)
def test_process_that_needs_a_new_interpreter_is_not_forked(arguments):
    assert build_request(arguments) is None
