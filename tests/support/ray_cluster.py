"""A multi-node Ray cluster on loopback, managed by a subprocess.

The head node has no CPUs, so no shard is scheduled on it. Coordinators connect to it.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ripplewalk.stream.cluster.environment import get_private_settings
from ripplewalk.stream.cluster.private import create_temp_directory, disable_cloud_detection

ROOT = Path(__file__).parents[2]
CACHE_HOME = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
# Command prefix for a new network namespace, in which only loopback has a route.
NETWORK_NAMESPACE_PREFIX = ["unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-c"]
NETWORK_NAMESPACE_PREFIX += ['ip link set lo up && exec "$@"', "sh"]
# By default, Ray takes up to a minute to declare a node dead.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 3,
}


def build_node_environment(settings):
    """Return an environment with this checkout, its kernel cache, and only Ray's `settings`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return (
        inherited | {"PYTHONPATH": os.pathsep.join(paths), "XDG_CACHE_HOME": CACHE_HOME} | settings
    )


def find_actor_processes(process):
    """Return the running shard actors among the descendants of `process`."""
    actors = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::ShardActor"):
                actors.append(child)
    return actors


def kill_tree(process):
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


class RayCluster:
    def __init__(self, node_count, cpu_count):
        self._directory, self._cpu_count = create_temp_directory(), cpu_count
        self.environment = get_private_settings()  # the variables that a coordinator needs to join
        self._process = psutil.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=build_node_environment(self.environment | disable_cloud_detection(self._directory)),
        )
        self.address = self._start_node({"num_cpus": 0, "_system_config": QUICK_HEALTH_CHECKS})[
            "address"
        ]
        self.nodes = []  # the raylet process of each worker node
        for _ in range(node_count):
            self.add_node()

    def add_node(self, **options):
        self.nodes.append(
            psutil.Process(self._start_node({"num_cpus": self._cpu_count, **options})["raylet"])
        )

    def kill_node(self, node):
        self.nodes.remove(node)
        kill_tree(node)

    def find_nodes_with_shards(self):
        """Return the nodes that host a shard, or all nodes if none does."""
        return [node for node in self.nodes if find_actor_processes(node)] or self.nodes

    def list_actors(self):
        return find_actor_processes(self._process)

    def close(self):
        kill_tree(self._process)
        self._process.communicate()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _start_node(self, options):
        print(json.dumps(options), file=self._process.stdin, flush=True)
        return json.loads(next(line for line in self._process.stdout if line.startswith("{")))


def _serve_node_requests():
    """Start a node per line of options on stdin. The OS kills the nodes when this process exits."""
    from ray.cluster_utils import Cluster

    from ripplewalk.stream.cluster.compat import disable_dashboard

    disable_dashboard()
    cluster = Cluster()
    minimal_options = {"include_log_monitor": False, "no_monitor": True, "resources": {"TPU": 0}}
    for line in sys.stdin:
        node = cluster.add_node(**minimal_options, **json.loads(line))
        raylet = node.all_processes["raylet"][0].process.pid
        print(json.dumps({"address": cluster.address, "raylet": raylet}), flush=True)


if __name__ == "__main__":
    _serve_node_requests()
