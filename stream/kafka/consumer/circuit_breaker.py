"""Detect that the reject rate of a topic's latest records exceeds a threshold."""

from collections import deque
from collections.abc import Mapping

WINDOW_SIZE = 1000
REJECT_THRESHOLD = 950


class CircuitBreaker:
    """Tracks the reject rate of a topic's most recent records.

    The `rejected` parameter maps each rejected record's index in a batch to its offset, in order.
    """

    def __init__(self) -> None:
        self._record_count = 0
        # The sequence number, partition and offset of the latest rejected records.
        self._recent_rejects: deque[tuple[int, int, int]] = deque(maxlen=REJECT_THRESHOLD)

    def find_rewind_offsets(self, partition: int, rejected: Mapping[int, int]) -> dict[int, int]:
        """Return each partition's rewind offset if this batch would trip the breaker, else {}."""
        if not rejected:
            return {}
        recent_rejects = self._recent_rejects.copy()
        for index, offset in rejected.items():
            recent_rejects.append((self._record_count + index, partition, offset))
            if (
                len(recent_rejects) == REJECT_THRESHOLD
                and recent_rejects[-1][0] - recent_rejects[0][0] < WINDOW_SIZE
            ):
                return {
                    partition_id: offset for _, partition_id, offset in reversed(recent_rejects)
                }
        return {}

    def record_batch(self, partition: int, record_count: int, rejected: Mapping[int, int]) -> None:
        """Record a batch of `record_count` records as read."""
        self._recent_rejects.extend(
            (self._record_count + index, partition, offset) for index, offset in rejected.items()
        )
        self._record_count += record_count
