"""A thread that polls each actor for a heartbeat, to detect unavailable shards."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from ripplewalk.stream.cluster.actor import ActorHeartbeat
from ripplewalk.stream.cluster.calls import UNREACHABLE_REASON

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 3  # exceeds the time for which a large RocksDB write holds the GIL


@dataclass
class _ActorState:
    actor: Any
    request: Any = None  # the outstanding heartbeat request
    requested_at: float = 0.0
    request_epoch: int | None = None  # the actor's epoch when that request was sent
    has_responded: bool = False
    error_message: str | None = None
    has_warned: bool = False  # whether the latest log message reported the shard as unavailable


def _log_availability_change(shard: int, state: _ActorState, error_message: str | None) -> None:
    if not error_message:
        if state.has_warned:
            log.info("shard %d is available again", shard)
        state.has_warned = False
    elif error_message != state.error_message:
        if state.has_responded:
            log.warning("shard %d is unavailable: %s", shard, error_message)
            state.has_warned = True
        else:
            log.info("waiting for shard %d: %s", shard, error_message)


class HealthMonitor:
    def __init__(self, actors: Sequence[Any]) -> None:
        self.epoch: int | None = None  # the latest epoch that every actor has received
        self._lost_epoch: int | None = None  # the latest epoch in which an actor restarted
        self._states = [_ActorState(actor) for actor in actors]
        self._has_logged_compilation = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll_actors, name="shard-health", daemon=True)
        self._thread.start()

    @property
    def has_restarted(self) -> bool:
        """Whether an actor has restarted in the current epoch."""
        return self.epoch is not None and self._lost_epoch == self.epoch

    def get_error_message(self, shard: int) -> str | None:
        return self._states[shard].error_message

    def clear_errors(self) -> None:
        """Clear all recorded errors. Call when every actor has just responded to a request."""
        for state in self._states:
            state.requested_at, state.error_message = time.monotonic(), None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _poll_actors(self) -> None:
        while not self._closed.is_set():
            for state in self._states:
                if state.request is None:
                    state.requested_at, state.request_epoch = time.monotonic(), self.epoch
                    state.request = state.actor.get_heartbeat.remote()
            self._closed.wait(_HEARTBEAT_INTERVAL_SECONDS)
            for shard, state in enumerate(self._states):
                error_message = self._check_heartbeat(state)
                _log_availability_change(shard, state, error_message)
                state.error_message = error_message

    def _check_heartbeat(self, state: _ActorState) -> str | None:
        if not ray.wait([state.request], timeout=0)[0]:
            if time.monotonic() - state.requested_at < _HEARTBEAT_TIMEOUT_SECONDS:
                return state.error_message
            if state.has_responded:
                return "not responding, or waiting for a node with a free CPU"
            return "starting, or waiting for a node with a free CPU"
        request, state.request = state.request, None
        is_current = state.request_epoch == self.epoch
        try:
            heartbeat: ActorHeartbeat = ray.get(request)
        except RayError:
            return UNREACHABLE_REASON if is_current else state.error_message
        state.has_responded = True
        if heartbeat.has_compiled and not self._has_logged_compilation:
            self._has_logged_compilation = True
            log.info("the shards are compiling their kernels, which can take a minute")
        if heartbeat.epoch is None and state.request_epoch is not None and is_current:
            self._lost_epoch = state.request_epoch
            return "process restarted"
        return "directory is locked by another process" if heartbeat.is_waiting_for_lock else None
