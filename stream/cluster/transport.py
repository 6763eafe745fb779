"""`Transport` on Ray actors. Ray schedules the actors, delivers requests and handles restarts."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError

from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError, Transport
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.cluster.actor import ShardActor
from ripplewalk.stream.cluster.build import get_build_id
from ripplewalk.stream.cluster.calls import (
    READ_TIMEOUT_SECONDS,
    TIMEOUT_REASON,
    RemoteCall,
    create_unavailable_error,
    fetch_results,
)
from ripplewalk.stream.cluster.health import HealthMonitor
from ripplewalk.stream.support.signals import StopSignal

_POLL_SECONDS = 0.2  # interval between abort checks while waiting
_CLOSE_TIMEOUT_SECONDS = 10


class RayTransport(Transport):
    def __init__(
        self,
        shard_count: int,
        create_shard: Callable[[], Any],
        check_cluster: Callable[[], None],
        cleanup: ExitStack,
    ) -> None:
        """`check_cluster` raises if the cluster has exited. `close` also closes `cleanup`."""
        self._check_cluster, self._cleanup = check_cluster, cleanup
        self._engine_thread = threading.get_ident()
        coordinator_build = get_build_id()
        actor_class: Any = ShardActor
        self._actors = [
            actor_class.remote(coordinator_build, shard, create_shard)
            for shard in range(shard_count)
        ]
        self._scatter_methods = [
            actor.execute_ordered_request.options(num_returns=shard_count) for actor in self._actors
        ]
        self._health = HealthMonitor(self._actors)
        self._epoch, self._request_counts = 0, [0] * shard_count
        self._readable_epoch: int | None = None  # the current epoch, or None until it is loaded
        self._failed_shards: set[int] = set()  # shards whose failure requires a reload

    def submit_request(self, shard: int, request: Request[Any]) -> RemoteCall:
        return RemoteCall(
            self._submit_ordered_request(
                self._actors[shard].execute_ordered_request, shard, request
            ),
            shard,
        )

    def submit_scatter(self, shard: int, request: Request[Any]) -> list[Any]:
        parts = self._submit_ordered_request(self._scatter_methods[shard], shard, request)
        return [RemoteCall(part, shard) for part in parts]

    def submit_read(self, shard: int, request: Request[Any]) -> RemoteCall:
        epoch = self._readable_epoch
        if epoch is None:
            raise ShardUnavailableError(
                "; ".join(self.get_shard_errors().values()) or "the shards are loading"
            )
        deadline = None
        if threading.get_ident() != self._engine_thread:
            self._raise_if_unavailable(shard)
            deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        return RemoteCall(self._actors[shard].execute_read.remote(epoch, request), shard, deadline)

    def gather_results(self, handles: Sequence[Any]) -> list[Any]:
        waiting = {call.result: call for call in handles}
        results: dict[Any, Any] = {}
        while waiting:
            done, _ = ray.wait(
                list(waiting), num_returns=len(waiting), timeout=_POLL_SECONDS, fetch_local=False
            )
            try:
                results.update(
                    zip(done, fetch_results([waiting.pop(ref) for ref in done]), strict=True)
                )
            except ShardUnavailableError as error:
                if threading.get_ident() == self._engine_thread:
                    self._failed_shards = self._failed_shards | {vars(error)["shard"]}
                raise
            if waiting:
                self._check_pending_calls(waiting.values())
        return [results[call.result] for call in handles]

    def is_reload_required(self) -> bool:
        return self._health.has_restarted or bool(self._failed_shards)

    def reconnect_shards(self) -> None:
        self._readable_epoch = None
        self._failed_shards = set(self.get_shard_errors())
        self._epoch += 1
        self._request_counts = [0] * len(self._actors)
        for shard, actor in enumerate(self._actors):
            while True:
                try:
                    self.gather_results([RemoteCall(actor.begin_epoch.remote(self._epoch), shard)])
                    break
                except ShardUnavailableError:
                    self._check_stop_signal()
                    time.sleep(_POLL_SECONDS)
        self._health.epoch = self._epoch
        self._health.clear_errors()

    def mark_shards_loaded(self) -> None:
        self._readable_epoch, self._failed_shards = self._epoch, set()
        self._health.clear_errors()

    def get_shard_errors(self) -> dict[int, str]:
        loading = dict.fromkeys(self._failed_shards, "reload in progress")
        reasons = (
            self._health.get_error_message(shard) or loading.get(shard)
            for shard in range(len(self._actors))
        )
        return {
            shard: str(create_unavailable_error(shard, reason))
            for shard, reason in enumerate(reasons)
            if reason
        }

    def close(self) -> None:
        self._readable_epoch = None
        with self._cleanup:
            self._health.close()
            closing = [
                actor.close.remote()
                for shard, actor in enumerate(self._actors)
                if not self._health.get_error_message(shard)
            ]
            with suppress(RayError, RipplewalkError):  # the next start recovers an unclosed shard
                self._check_cluster()
                ray.get(closing, timeout=_CLOSE_TIMEOUT_SECONDS)

    def _submit_ordered_request(self, remote_method: Any, shard: int, request: Request[Any]) -> Any:
        request_index = self._request_counts[shard]
        self._request_counts[shard] += 1
        return remote_method.remote(self._epoch, request_index, request)

    def _raise_if_unavailable(self, shard: int) -> None:
        if reason := self._health.get_error_message(shard):
            raise create_unavailable_error(shard, reason)

    def _check_pending_calls(self, calls: Collection[RemoteCall]) -> None:
        """Raise if a wait should abort. Other threads time out, but the engine's thread waits until
        Ray declares the shard dead: a failure there reloads all shards, which costs more."""
        self._check_cluster()
        for call in calls:
            if call.deadline is None:
                self._check_stop_signal()
            else:
                self._raise_if_unavailable(call.shard)
                if time.monotonic() > call.deadline:
                    raise create_unavailable_error(call.shard, TIMEOUT_REASON)

    def _check_stop_signal(self) -> None:
        if StopSignal.is_requested and any(
            map(self._health.get_error_message, range(len(self._actors)))
        ):
            raise RipplewalkError(
                f"stopped while {'; '.join(self.get_shard_errors().values())}. No data is lost: "
                "the next start resumes from the stored state"
            )
