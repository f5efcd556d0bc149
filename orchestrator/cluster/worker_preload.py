"""The fork server of the embedded Ray imports this module, so that its workers start ready."""

import orchestrator.cluster.baseline_tasks
import orchestrator.cluster.tune_adapter  # noqa: F401
from trainables.keys import Keys

Keys.from_seeds([0]).fork(
    "preload"
)  # The first kernel call imports the kernels and initialises Numba.
