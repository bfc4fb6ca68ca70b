"""The `ray` command, confined to loopback so that two nodes can run on one machine."""

import sys
from unittest.mock import patch

from ray.scripts.scripts import main

LOOPBACK_OPTIONS = [
    "--node-ip-address=127.0.0.1",
    "--num-cpus=1",
    "--object-store-memory=80000000",
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
]

if __name__ == "__main__":
    sys.argv += LOOPBACK_OPTIONS
    with (
        # The API server queries cloud metadata addresses and reports usage, and no option disables it.
        patch("ray._private.node.Node.start_api_server"),
        # Ray's loopback mode rejects a second node. Its cluster mode replaces 127.0.0.1 with a routable IP.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        patch("ray._private.services.node_ip_address_from_perspective", return_value="127.0.0.1"),
    ):
        main()
