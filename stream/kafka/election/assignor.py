"""The group's assignor. It assigns no partitions, and only designates the writer."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from kafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from kafka.errors import InconsistentGroupProtocolError
from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)

_WRITER, _STANDBY = b"writer", b"standby"


class WriterAssignor(AbstractPartitionAssignor):
    """Elects the writer. Both constructor callbacks run on the client's network thread."""

    name = "ripplewalk-writer"

    def __init__(
        self, get_rank: Callable[[], list[int]], on_result: Callable[[bool], None]
    ) -> None:
        self._get_rank = get_rank
        self._on_result = on_result

    def metadata(self, topics: Iterable[str]) -> Any:
        return ConsumerProtocolSubscription(
            0, sorted(topics), json.dumps(self._get_rank()).encode()
        )

    def assign(self, cluster: Any, members: list[Any]) -> dict[str, Any]:
        """Elect the highest-ranked member. Daemons with disjoint topics have separate graphs, so
        each can be a writer."""
        claimed_topics: set[str] = set()
        assignments = {}
        for member in sorted(members, key=_get_sort_key, reverse=True):
            is_writer = claimed_topics.isdisjoint(member.metadata.topics)
            if is_writer:
                claimed_topics.update(member.metadata.topics)
            role = _WRITER if is_writer else _STANDBY
            assignments[member.member_id] = ConsumerProtocolAssignment(0, [], role)
        return assignments

    def on_assignment(self, assignment: Any, generation: int) -> None:
        # Kafka 4 admits any assignor to a group that uses its newer protocol, and then assigns
        # partitions on the broker.
        if assignment.user_data not in (_WRITER, _STANDBY):
            raise InconsistentGroupProtocolError
        self._on_result(assignment.user_data == _WRITER)


def _get_sort_key(member: Any) -> tuple[list[int], str]:
    return json.loads(bytes(member.metadata.user_data)), member.member_id
