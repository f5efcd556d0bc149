"""Starts a worker node like `ray.cluster_utils`. `ray start` would use a non-loopback address."""

import json
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = dict.fromkeys(["min_worker_port", "max_worker_port", "node_manager_port"], 0)
    options = {"object_store_memory": 10**8, "dashboard_agent_listen_port": 0}
    parameters = RayParams(**ports, **options, include_log_monitor=False, **json.loads(sys.argv[1]))
    print(Node(parameters, head=False).node_id, flush=True)
    sys.stdin.read()
