"""All uses of Ray's private APIs. Review this file after upgrading Ray."""

import atexit
import logging
from pathlib import Path

import ray
from ray._private import utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.job_config import JobConfig

log = logging.getLogger(__name__)

# The object store fits one exchange step in both directions, and any excess spills to disk. It is
# kept small because its pages count as resident in every process that has accessed them.
_STORE_BYTES_PER_SHARD, _MIN_STORE_BYTES = 20 << 20, 80 << 20


def disable_dashboard() -> None:
    """Disable all dashboard components in the nodes that this process starts.

    Even with the dashboard off, Ray starts its API server, which queries cloud metadata addresses
    to detect the provider. A node requires its agent, but an agent that lacks the dashboard's
    dependencies opens no port.
    """
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    utils.get_dashboard_dependency_error = lambda: ImportError()


def start_head(directory: Path, cpu_count: int, worker_environment: dict[str, str]) -> Node:
    """Start a single-node cluster. The OS kills its processes when this process exits."""
    disable_dashboard()
    parameters = RayParams(
        num_cpus=cpu_count,
        num_gpus=0,
        resources={"TPU": 0},  # otherwise Ray queries a metadata address for the TPU type
        object_store_memory=max(cpu_count * _STORE_BYTES_PER_SHARD, _MIN_STORE_BYTES),
        temp_dir=str(directory),
        session_name="s",  # a Unix socket path is limited to about 100 bytes
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        env_vars=worker_environment,
    )
    return Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)


def join_cluster(address: str) -> None:
    """Connect this process to the cluster at `address`. Off the main thread, Ray does not replace
    the signal handlers."""
    # Ray prints notices, such as worker deaths, to stdout. Redirect them to the debug log.
    worker.print_to_stdstream = lambda data, **_: log.debug("Ray: %s", *data["lines"])
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    atexit.unregister(ray.shutdown)  # `ray.shutdown` would block after a `ray.init` timeout
    # A non-client job would prepend the working directory to the shards' import path.
    job = JobConfig(_client_job=True)
    ray.init(address, job_config=job, configure_logging=False, log_to_driver=False)
