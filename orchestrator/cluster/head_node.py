"""The script that runs `ray start` with a fork server. Its first argument is the socket's path."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

from ray.scripts.scripts import main

if __name__ == "__main__":
    with patch.dict(os.environ):  # Importing the package restores the user's HOME.
        from orchestrator.cluster import fork_server

    fork_server.start_fork_server(Path(sys.argv.pop(1)))
    main()
