"""Ray's settings, which Ray reads from environment variables once, at import."""

import os
import secrets
from functools import cache

# Settings for the coordinator process, on both private and external clusters.
DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # when a shard dies, most failed calls are never gathered
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run` uploads the working directory
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # the handler prints a stack trace on SIGTERM
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}

_PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this confines Ray to loopback
    "RAY_AUTH_MODE": "token",
    # By default, Ray rejects a large result once the temporary directory's disk is 95% full.
    "RAY_local_fs_capacity_threshold": "1",
    "RAY_memory_monitor_refresh_ms": "0",  # the memory guard pauses reads; Ray would kill workers
    "RAY_worker_niceness": "0",  # by default, workers have a lower scheduling priority
    # The remaining settings save the CPU, memory and log files of unused features.
    "RAY_event_stats": "0",
    "RAY_event_log_reporter_enabled": "0",
    "RAY_enable_timeline": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    # Smaller values are inlined in the RPC, at a third of the cost of the object store.
    "RAY_max_direct_call_object_size": str(512 << 10),
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


def get_private_settings() -> dict[str, str]:
    return {**DRIVER_SETTINGS, **_PRIVATE_SETTINGS, "RAY_AUTH_TOKEN": _get_auth_token()}


def apply_private_settings() -> None:
    """Apply the private cluster's settings. Remove the user's, which are for another cluster."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(get_private_settings())


@cache  # Ray caches the first token that it reads in a process
def _get_auth_token() -> str:
    return secrets.token_hex(32)
