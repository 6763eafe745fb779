"""Computes the memory limit, and stops admitting events when the process approaches it."""

import resource
import time
from typing import TYPE_CHECKING

import psutil
from pydantic import ByteSize, Field

from ripplewalk.engine.events import ADD, Events
from ripplewalk.engine.runtime.cgroups import read_memory_limits
from ripplewalk.engine.settings import Section

if TYPE_CHECKING:
    from ripplewalk.engine.execution.base import BaseEngine

_MIB = 1 << 20
# The engine reserves about 4 times the limit in address space, and libraries reserve as much again.
_ADDRESS_SPACE_FACTOR = 8
# Upper bounds on the memory per event and per vertex, excluding ids and vectors.
EVENT_BYTES = 300
VERTEX_BYTES = 400
POLL_INTERVAL_SECONDS = 0.1


class MemorySettings(Section):
    limit: ByteSize | None = Field(None, ge=64 << 20, le=1 << 44)
    """Reading stops near this memory usage, such as 8GiB. Default: the cgroup or machine limit."""


def get_memory_limit(settings: MemorySettings) -> int:
    """Return the minimum of `settings.limit`, the cgroup limits, the rlimits and RAM, in bytes."""
    limits = [int(settings.limit or 1 << 62), psutil.virtual_memory().total, *read_memory_limits()]
    # RLIMIT_DATA (`ulimit -d`) counts private writable mappings, including untouched pages.
    for rlimit in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        address_space, _ = resource.getrlimit(rlimit)
        if address_space != resource.RLIM_INFINITY:
            limits.append(address_space // _ADDRESS_SPACE_FACTOR)
    return min(limits)


def compute_reserve_bytes(limit: int) -> int:
    """Return the bytes of `limit` reserved for training, storage, queries and snapshots."""
    return max(limit // 10, 64 * _MIB)


class MemoryGuard:
    """Rejects events whose estimated memory cost exceeds the headroom below `limit`."""

    def __init__(self, limit: int, engine: BaseEngine) -> None:
        self.limit = limit
        self.error_message: str | None = None  # error message while events are not admitted
        self._engine = engine
        self._row_bytes = VERTEX_BYTES + engine.row_bytes
        self._reserve = compute_reserve_bytes(limit)
        self._process = psutil.Process()
        self._cached_headroom = 0  # the last measured headroom, minus the bytes admitted since
        self._next_poll_time = 0.0

    @property
    def used_bytes(self) -> int:
        return self._process.memory_info().rss

    @property
    def headroom(self) -> int:
        """The bytes available before reading stops. Other processes can reduce this value."""
        machine_headroom = psutil.virtual_memory().available - min(self._reserve, 256 * _MIB)
        process_headroom = self.limit - self._reserve - self.used_bytes
        return min(process_headroom, machine_headroom) - self._engine.stats.pending_bytes

    def try_admit_events(self, events: Events) -> bool:
        if not (events.op == ADD).any():  # remove and erase events only free memory
            return True
        error_message = self._try_reserve_memory(events)
        self.error_message = error_message and (self.error_message or error_message)
        return not error_message

    def _try_reserve_memory(self, events: Events) -> str | None:
        cost = len(events) * (EVENT_BYTES + 2 * self._row_bytes)  # worst case: all vertices are new
        if cost > self._cached_headroom or time.monotonic() >= self._next_poll_time:
            self._cached_headroom = self.headroom
            self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        if cost > self._cached_headroom:
            cost, fits = self._compute_exact_cost(events)
            if not fits:
                return format_limit_error(
                    "the memory limit", self.used_bytes, self.limit, self._cached_headroom, cost
                )
        self._cached_headroom -= cost
        return None

    def _compute_exact_cost(self, events: Events) -> tuple[int, bool]:
        """Return the cost of `events` in bytes, counting only new vertices, and whether it fits."""
        new_vertex_count = int(
            (self._engine.view.ids.get_rows(list({*events.src, *events.dst})) < 0).sum()
        )
        free_row_count = self._engine.stats.free_row_count
        new_row_count = max(0, new_vertex_count - free_row_count)
        cost = len(events) * EVENT_BYTES + new_row_count * self._row_bytes
        # Rows freed by expiry still count towards RSS. Events that only reuse such rows may use
        # half of the reserve; otherwise a state that reached the limit could never resume reading.
        only_reuses_rows = free_row_count and not new_row_count
        return cost, cost <= self._cached_headroom + (self._reserve // 2 if only_reuses_rows else 0)


def format_limit_error(limit_name: str, used: int, limit: int, headroom: int, cost: int) -> str:
    return (
        f"reading has stopped near {limit_name}: "
        f"{used // _MIB:,} MiB of {limit // _MIB:,} MiB are in"
        f" use, the next events need {-(-cost // _MIB):,} MiB and {max(headroom, 0) // _MIB:,} MiB"
        " are available. No data is lost. Restart with more memory (memory.limit, which is at most"
        " an eighth of `ulimit -v` and `ulimit -d`) or with graph.expire_after, or rebuild with"
        " more shards, or fewer dimensions or models"
    )
