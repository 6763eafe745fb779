"""Membership in the consumer group, which elects the writer and exposes its committed offsets."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from queue import SimpleQueue
from typing import Any

from kafka import OffsetAndMetadata, TopicPartition, errors
from kafka.structs import MemberState

from ripplewalk.stream.kafka import compat
from ripplewalk.stream.kafka.clients import (
    ClusterMonitor,
    UnreachableError,
    describe_error,
    make_consumer,
)
from ripplewalk.stream.kafka.election.assignor import WriterAssignor
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_MEMBER_CONFIG = {
    "session_timeout_ms": 10_000,  # the delay before a crashed writer is detected
    "heartbeat_interval_ms": 2000,
    "max_poll_interval_ms": 60_000,
    "metadata_max_age_ms": 20_000,
}
_RECONNECT_SECONDS = 30
_LEAVE_SECONDS = 5
_RECOMMIT_SECONDS = 5
_TIMEOUT_MS = 5000


class Election:
    """Runs the writer election on one thread. Attributes and all other methods are thread-safe.

    Reading is safe without the group, since each state has every partition and its own positions.
    So a state that is not behind the group's offsets, as after any restart of a single daemon,
    reads while the election is pending. Only the elected writer has an epoch, and commits.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        offsets: Mapping[TopicPartition, int],
        is_read: Callable[[TopicPartition], bool],
    ) -> None:
        self.may_read = False
        self.is_standby = False
        self.epoch: int | None = None
        self.failed_commits = 0
        self._settings = settings
        self._offsets = offsets  # the stored offsets; replaced, never mutated
        self._is_read = is_read  # the reader detects added and deleted partitions first
        self._committed: Mapping[TopicPartition, int] | None = None
        self._recommit_at = math.inf  # the retry time for offsets that the broker rejected
        self._last_epoch = 0
        self._is_elected = False
        self._is_claim_pending = False
        self._failure: str | None = None
        self._commit_failure: str | None = None
        self._leaving = threading.Event()
        self._leave_deadline = 0.0

    @property
    def error_message(self) -> str | None:
        group = self._settings.group
        if failure := self._failure or (self._is_claim_pending and self._commit_failure):
            return f"cannot join group {group}: {failure}"
        if self.is_standby:
            return f"standby: another daemon is the writer of group {group}"
        return None if self.may_read else f"waiting for group {group} to elect its writer"

    def commit_offsets(self, offsets: Mapping[TopicPartition, int]) -> None:
        self._offsets = offsets

    def leave_group(self) -> float:
        """Signal the election thread to commit and exit. Return its maximum duration in seconds."""
        self._leave_deadline = time.monotonic() + _LEAVE_SECONDS
        self._leaving.set()
        return _LEAVE_SECONDS + 2

    def run_election_loop(self) -> None:
        while not self._leaving.is_set():
            backoff_seconds = 1
            try:
                self._run_membership()
            except errors.InconsistentGroupProtocolError:
                self._failure = "other applications use it. Set kafka.group to a unique name"
                backoff_seconds = (
                    _RECONNECT_SECONDS  # each attempt may briefly revoke their partitions
                )
            except (errors.KafkaError, UnreachableError) as error:
                self._failure = describe_error(error)
            self._clear_leadership()
            self._leaving.wait(backoff_seconds)

    def _run_membership(self) -> None:
        monitor, results = ClusterMonitor(), SimpleQueue[bool]()
        consumer = make_consumer(
            self._settings,
            monitor,
            group_id=self._settings.group,
            partition_assignment_strategy=[WriterAssignor(self._get_rank, results.put)],
            **_MEMBER_CONFIG,
        )
        try:
            consumer.subscribe(self._settings.topics)
            while not (partitions := monitor.get_partitions(self._settings.topics)):
                if self._leaving.wait(0.05):
                    return
                _check_connectivity(consumer, monitor)
            if not self.may_read and not self.is_standby:
                self.may_read = not any(
                    self._is_behind_committed_offset(consumer, partition)
                    for partition in partitions
                )
                self._failure = None
            while self._run_iteration(consumer, monitor, results):
                _check_connectivity(consumer, monitor)
        finally:
            consumer.close(timeout_ms=1000)

    def _run_iteration(
        self, consumer: Any, monitor: ClusterMonitor, results: SimpleQueue[bool]
    ) -> bool:
        """Poll the group, and commit offsets if due. Return whether the loop should continue."""
        # Read the flag before the offsets, so that the final offsets are committed.
        is_leaving = self._leaving.is_set()
        membership = consumer.group_metadata()
        if membership.generation_id < 0:
            self._clear_leadership()
        if membership.state == MemberState.REBALANCING:
            compat.resume_join(consumer)
        # kafka-python repeats a join that ends between two polls, so poll longer in a rebalance.
        consumer.poll(0 if membership.state == MemberState.STABLE else 100)
        while not results.empty():
            self._handle_election_result(results.get())
        is_stable = consumer.group_metadata().state == MemberState.STABLE
        offsets = {
            partition: offset
            for partition, offset in self._offsets.items()
            if self._is_read(partition)
        }
        is_commit_due = (
            self._is_claim_pending
            or offsets != self._committed
            or time.monotonic() > self._recommit_at
        )
        if is_stable and self._is_elected and is_commit_due:
            self._commit_offsets(consumer, monitor.get_partitions(self._settings.topics), offsets)
        if is_leaving:
            has_uncommitted = self.may_read and offsets != self._committed
            failure = monitor.get_connection_error() or self._commit_failure
            return has_uncommitted and not failure and time.monotonic() <= self._leave_deadline
        if is_stable:  # half a heartbeat interval, which is also the minimum commit interval
            self._leaving.wait(consumer.config["heartbeat_interval_ms"] / 2000)
        return True

    def _get_rank(self) -> list[int]:
        """Rank by epoch, so that the current writer is re-elected, then by total stored offsets."""
        return [self.epoch or 0, sum(self._offsets.values())]

    def _handle_election_result(self, elected: bool) -> None:
        if not elected:
            self._clear_leadership()
        self._is_elected = self._is_claim_pending = self.may_read = elected
        self.is_standby = not elected
        self._failure = None

    def _clear_leadership(self) -> None:
        self.epoch, self._is_elected, self._is_claim_pending = None, False, False

    def _commit_offsets(
        self, consumer: Any, partitions: list[TopicPartition], offsets: dict[TopicPartition, int]
    ) -> None:
        """Commit `offsets` with the epoch as metadata. Kafka rejects a stale member's commit.

        An unauthorized or missing topic fails only its own offsets. The epoch is claimed once it
        is committed on partition 0 of any of kafka.topics, where the next writer reads it.
        """
        first_partitions = [partition for partition in partitions if partition.partition == 0]
        requested = dict.fromkeys(first_partitions, 0) | offsets
        try:
            epoch = (
                self._select_epoch(consumer, first_partitions)
                if self._is_claim_pending
                else self.epoch
            )
            metadata = f"ripplewalk epoch {epoch}"
            commit_entries = {
                partition: OffsetAndMetadata(offset, metadata, -1)
                for partition, offset in requested.items()
            }
            partition_errors = compat.commit_permitted_offsets(
                consumer, commit_entries, _TIMEOUT_MS
            )
            if first_partitions and all(
                partition in partition_errors for partition in first_partitions
            ):
                raise partition_errors[first_partitions[0]]
        except errors.KafkaError as error:
            if not self._commit_failure:
                log.warning(
                    "a commit to Kafka failed, and will be retried: %s", describe_error(error)
                )
            self._commit_failure = describe_error(error)
            self.failed_commits += 1
            return
        if epoch != self.epoch:
            log.info("elected the writer of group %s, with epoch %s", self._settings.group, epoch)
        self.epoch, self._committed = epoch, offsets
        self._is_claim_pending, self._commit_failure = False, None
        self._recommit_at = time.monotonic() + _RECOMMIT_SECONDS if partition_errors else math.inf

    def _select_epoch(self, consumer: Any, partitions: Iterable[TopicPartition]) -> int:
        """Return an epoch above every other writer's, regardless of the age of this state.

        The epoch in the committed offsets protects against a slow clock. The clock protects against
        a group that has expired or was deleted.
        """
        committed = (_fetch_committed_offset(consumer, partition) for partition in partitions)
        metadata = " ".join(offset.metadata or "" for offset in committed if offset)
        committed_epoch = max(map(int, re.findall(r"ripplewalk epoch (\d+)", metadata)), default=0)
        if self.epoch and self.epoch >= committed_epoch:
            return self.epoch
        self._last_epoch = max(
            committed_epoch + 1, self._last_epoch + 1, time.time_ns() // 1_000_000
        )
        return self._last_epoch

    def _is_behind_committed_offset(self, consumer: Any, partition: TopicPartition) -> bool:
        committed = _fetch_committed_offset(consumer, partition)
        return bool(committed and committed.offset > self._offsets.get(partition, 0))


def _fetch_committed_offset(consumer: Any, partition: TopicPartition) -> OffsetAndMetadata | None:
    """Return the committed offset, or None. The reader reports authorization errors."""
    try:
        return consumer.committed(partition, True, _TIMEOUT_MS)
    except errors.TopicAuthorizationFailedError:
        return None


def _check_connectivity(consumer: Any, monitor: ClusterMonitor) -> None:
    if (
        monitor.metadata_age_seconds
        > consumer.config["metadata_max_age_ms"] / 1000 + _RECONNECT_SECONDS
    ):
        raise UnreachableError(monitor.get_connection_error() or "no broker responds")
