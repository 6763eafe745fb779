"""The Ray actor that hosts one shard, and rejects stale or out-of-order requests.

The coordinator starts a new epoch each time it loads the shards, and every request carries its
epoch. A restarted actor has no epoch, so no request can run against its empty shard.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from numba.core import event
from threadpoolctl import threadpool_limits

from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.open_files import raise_open_file_limit
from ripplewalk.engine.store.opening import StateLockedError
from ripplewalk.stream.cluster.build import get_build_id
from ripplewalk.stream.cluster.calls import RemoteCall, create_unavailable_error, fetch_results
from ripplewalk.stream.support.gil import SWITCH_INTERVAL_SECONDS

_LOCK_RETRY_SECONDS = 0.2
_READ_THREADS = 4


class ActorHeartbeat(NamedTuple):
    epoch: int | None
    is_waiting_for_lock: bool  # whether a request is blocked on the lock of the shard's directory
    has_compiled: bool  # actor logs are hidden, so the coordinator logs the compilation delay


@ray.remote(  # type: ignore[call-overload]
    num_cpus=1,
    max_restarts=-1,
    max_task_retries=0,
    scheduling_strategy="SPREAD",
    concurrency_groups={"read": _READ_THREADS, "heartbeat": 1},
    allow_out_of_order_execution=False,
    enable_task_events=False,
)
class ShardActor:
    def __init__(
        self, coordinator_build: str, shard_index: int, create_shard: Callable[[], Any]
    ) -> None:
        if (shard_build := get_build_id()) != coordinator_build:
            raise RipplewalkError(f"build mismatch: shard has ripplewalk {shard_build}")
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # applies to a BLAS library loaded later
        threadpool_limits(1)
        raise_open_file_limit()
        self._shard_index, self._shard = shard_index, create_shard()
        self._epoch: int | None = None
        self._request_count = 0
        self._failure: Exception | None = None
        self._is_waiting_for_lock = False
        self._compile_listener = event.TimingListener()
        event.register("numba:compile", self._compile_listener)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._request_count, self._failure = epoch, 0, None

    def execute_ordered_request(self, epoch: int, request_index: int, request: Request[Any]) -> Any:
        """Execute a mutating request. The coordinator does not gather every result, so after a
        failed or lost request, all later requests of the same epoch fail too."""
        self._check_epoch(epoch)
        if self._failure:
            raise self._failure
        if request_index != self._request_count:
            raise create_unavailable_error(self._shard_index, "a request was lost")
        self._request_count += 1
        try:
            return self._execute_when_unlocked(_resolve_arguments(request))
        except Exception as error:
            self._failure = self._add_shard_prefix(error)
            raise self._failure from error.__cause__

    @ray.method(concurrency_group="read")
    def execute_read(self, epoch: int, request: Request[Any]) -> Any:
        self._check_epoch(epoch)
        try:
            return self._shard.execute_request(_resolve_arguments(request))
        except Exception as error:
            raise self._add_shard_prefix(error) from error.__cause__
        finally:
            self._check_epoch(epoch)  # a reload may have started during the read

    @ray.method(concurrency_group="heartbeat")
    def get_heartbeat(self) -> ActorHeartbeat:
        return ActorHeartbeat(self._epoch, self._is_waiting_for_lock, self._compile_listener.done)

    def close(self) -> None:
        self._epoch = None
        self._shard.close()

    def _check_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            raise create_unavailable_error(self._shard_index, "reload in progress")

    def _execute_when_unlocked(self, request: Request[Any]) -> Any:
        """Retry while the shard's directory is locked. The coordinator holds the state's lock, so
        only a terminating actor can hold the shard's."""
        try:
            while True:
                try:
                    return self._shard.execute_request(request)
                except StateLockedError:
                    self._is_waiting_for_lock = True
                    time.sleep(_LOCK_RETRY_SECONDS)
        finally:
            self._is_waiting_for_lock = False

    def _add_shard_prefix(self, error: Exception) -> Exception:
        """Prefix a user-facing error with the shard index. Other errors keep their traceback."""
        name = f"shard {self._shard_index}"
        if isinstance(error, OSError | MemoryError):
            return RipplewalkError(f"{name}: {str(error) or repr(error)}")
        if isinstance(error, RipplewalkError) and not re.search(r"\bshard \d", str(error)):
            error.args = (f"{name}: {error}",)
        return error


def _resolve_arguments(request: Request[Any]) -> Request[Any]:
    """Replace future arguments with their results. Ray would resolve top-level arguments itself,
    but would block all later calls to this actor meanwhile, including reads and heartbeats."""
    results = iter(fetch_results([arg for arg in request.args if isinstance(arg, RemoteCall)]))
    return Request(
        request.method,
        *(next(results) if isinstance(arg, RemoteCall) else arg for arg in request.args),
    )
