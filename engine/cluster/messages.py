"""Messages between the coordinator and the shards. All rows are coordinator rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.execution.base import EngineStats
from ripplewalk.engine.graph.relations import Relations
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.training.initial_backlog import Phase


@dataclass
class PendingUpdates:
    """Updates for one shard. They are sent with its next request, which saves a round trip."""

    relations: Relations = field(default_factory=Relations)
    global_size: tuple[int, int] = 0, 0  # vertex count and edge count of the whole graph
    degrees: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # (rows, degrees)
    work: list[tuple[int, np.ndarray]] = field(default_factory=list)  # sequence number, items
    # Pairs of rows and their generations.
    new_replicas: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


class ShardStatus(NamedTuple):
    """Returned with every mutating request. Its vertex counts are counts of replicas."""

    stats: EngineStats = EngineStats(0, 0, 0.0, 0, {}, 0, 0)
    pending_count: int = 0
    trained_sequence_number: int = 0
    phase: Phase = Phase.NEW
    round_count: int = 0
    sent_bytes: int = 0  # vector bytes sent to other shards since the last load


class ShardDelta(NamedTuple):
    """The changes that one request made to a shard's graph."""

    results: np.ndarray  # a result code per event, excluding erases
    edges: np.ndarray  # edge changes in event order, followed by those of the erases
    before: np.ndarray
    after: np.ndarray
    dropped_rows: np.ndarray  # mirrors that lost their last edge on this shard


class TrainingReport(NamedTuple):
    """The result of a shard's training round, or the barrier at which the shard is waiting."""

    rows_to_merge: np.ndarray = NO_ROWS  # vertices whose replicas need a merge
    updated_rows: np.ndarray = NO_ROWS  # the rows to merge, and the shard's changed master rows
    is_trained: np.ndarray = NO_ROWS > 0  # one flag per updated row
    partial_sum: np.ndarray | None = None  # the shard's term of a sum barrier
    needs_means: bool = False  # true at a `MeanStep` barrier
