"""Fetches the results of shard requests, and translates Ray's errors."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray import exceptions
from ray.exceptions import RayError, RayTaskError

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.cluster.build import get_build_id

READ_TIMEOUT_SECONDS = 30
TIMEOUT_REASON = f"request timed out after {READ_TIMEOUT_SECONDS} s"
UNREACHABLE_REASON = "process exited or is unreachable"


class RemoteCall(NamedTuple):
    result: ray.ObjectRef
    shard: int
    deadline: float | None = None  # None for requests from the engine's thread

    def get_remaining_seconds(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


def create_unavailable_error(shard: int, reason: str) -> ShardUnavailableError:
    error = ShardUnavailableError(f"shard {shard} is unavailable: {reason}")
    vars(error)["shard"] = shard  # the error may propagate through another shard's request
    return error


def fetch_results(calls: Sequence[RemoteCall]) -> list[Any]:
    """Fetch the results of `calls` concurrently.

    Ray drops a transfer when `ray.get` times out, so a large result would never arrive if this
    were polled. And `ray.wait` can wait forever for results that don't fit in the object store.
    """
    if len(calls) > 1:
        with suppress(RayError, OSError):  # Ray's error does not identify the failed call
            return ray.get(
                [call.result for call in calls], timeout=calls[0].get_remaining_seconds()
            )
    return [_fetch_result(call) for call in calls]


def _fetch_result(call: RemoteCall) -> Any:
    try:
        return ray.get(call.result, timeout=call.get_remaining_seconds())
    except (RayError, OSError) as error:  # OSError means that the local node is shutting down
        raise translate_error(call, error) from None


def translate_error(call: RemoteCall, error: Exception) -> Exception:
    """Return the error to raise for `call`. Unexpected errors keep Ray's wrapper and traceback."""
    match cause := error.cause if isinstance(error, RayTaskError) else error:
        case RipplewalkError():
            return cause
        case exceptions.ObjectStoreFullError() | exceptions.OutOfDiskError():
            return RipplewalkError(
                f"Ray has no space for a result of shard {call.shard}: its object store or the "
                "disk of its temporary directory is full"
            )
        case _ if cause is not error or isinstance(error, exceptions.UnserializableException):
            return error
        case exceptions.ActorDiedError(actor_init_failed=True):
            reason = str(error).strip().splitlines()[-1].split("RipplewalkError: ")[-1]
            return RipplewalkError(
                f"shard {call.shard} cannot start on its node: {reason}. Every node needs the same "
                f"install of ripplewalk[cluster] as the coordinator, which has {get_build_id()}"
            )
        case exceptions.OutOfMemoryError():
            return create_unavailable_error(
                call.shard, "killed by Ray because its node was out of memory"
            )
        case exceptions.GetTimeoutError():
            return create_unavailable_error(call.shard, TIMEOUT_REASON)
    return create_unavailable_error(call.shard, UNREACHABLE_REASON)
