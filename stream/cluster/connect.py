"""Starts or joins a Ray cluster, and creates the shard actors on it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any

from ripplewalk.engine.cluster.transport import Transport
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.cluster.environment import DRIVER_SETTINGS, apply_private_settings
from ripplewalk.stream.cluster.private import PrivateCluster
from ripplewalk.stream.support.signals import StopSignal

log = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS, _JOIN_TIMEOUT_SECONDS = 120, 30


def require_ray(shard_count: int) -> None:
    if shard_count > 1 and not find_spec("ray"):
        raise UsageError(f"{shard_count} shards need Ray: run pip install 'ripplewalk[cluster]'")


def connect_to_ray(settings: EngineSettings, create_shard: Callable[[], Any]) -> Transport:
    shard_count, address = settings.cluster.shards, settings.cluster.address
    require_ray(shard_count)
    if address and (address == "local" or "://" in address):  # special values for `ray.init`
        raise UsageError(f"cluster.address: expected HOST:PORT or auto, not {address}")
    check_cluster: Callable[[], None] = lambda: None  # noqa: E731
    with ExitStack() as stack:
        if address:
            os.environ.update(DRIVER_SETTINGS | dict(os.environ))
            _join_with_timeout(address, check_cluster, _JOIN_TIMEOUT_SECONDS)
        else:
            apply_private_settings()
            cluster = stack.enter_context(closing(PrivateCluster(shard_count)))
            check_cluster = cluster.check_process_running
            _wait_until(
                lambda: cluster.address, check_cluster, _START_TIMEOUT_SECONDS, "Ray did not start"
            )
            _join_with_timeout(str(cluster.address), check_cluster, _START_TIMEOUT_SECONDS)
        import ray

        stack.callback(ray.shutdown)  # also terminates the actors
        from ripplewalk.stream.cluster.transport import RayTransport

        log.info("starting %d shards on %s", shard_count, address or "a private Ray cluster")
        cleanup = ExitStack()
        transport = RayTransport(shard_count, create_shard, check_cluster, cleanup)
        cleanup.push(stack.pop_all())
        return transport


def _join_with_timeout(address: str, check_cluster: Callable[[], None], timeout: float) -> None:
    """Join on a separate thread, because `ray.init` has no timeout and ignores signals."""
    from ripplewalk.stream.cluster.compat import join_cluster

    joined: Future[None] = Future()

    def run_join() -> None:
        try:
            join_cluster(address)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=run_join, name="ray-init", daemon=True).start()
    failure = f"cannot join the Ray cluster at {address}"
    advice = (
        "Check that this machine is one of its nodes, and that RAY_AUTH_MODE, the token and the "
        "TLS variables match those of its head node"
    )
    _wait_until(joined.done, check_cluster, timeout, f"{failure}. {advice}. No response")
    if error := joined.exception():
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise RipplewalkError(f"{failure}: {cause}. {advice}")


def _wait_until(
    predicate: Callable[[], Any],
    check_cluster: Callable[[], None],
    timeout: float,
    timeout_message: str,
) -> None:
    deadline = time.monotonic() + timeout
    while not predicate():
        check_cluster()
        if StopSignal.is_requested:
            raise RipplewalkError("stopped while waiting for Ray")
        if time.monotonic() > deadline:
            raise RipplewalkError(f"{timeout_message} in {timeout} s")
        time.sleep(0.02)
