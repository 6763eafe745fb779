"""Replica synchronisation: mirrors are averaged into the master, which then overwrites them.

The coordinator only routes row numbers. The vectors are transferred directly between shards.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.shard_merging import ShardMerger
from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.cluster.vector_batches import VectorBatch
from ripplewalk.engine.ranker.query import NO_ROWS

_MAX_STEP_BYTES = 8 << 20  # approximate limit on the bytes in transit per shard

Mirrors = dict[int, np.ndarray]  # distinct rows, keyed by shard


class ExchangeStep(NamedTuple):
    """One chunk of an exchange. All mirrors of a vertex are in the same step."""

    mirrors: Mirrors
    requested_rows: dict[
        int, list[np.ndarray]
    ]  # the mirror rows, keyed by master shard and then by mirror shard


class ReplicaExchange:
    def __init__(self, client: ShardClient) -> None:
        self._client = client

    def plan_steps(self, mirrors: Mirrors, row_bytes: int) -> Iterator[ExchangeStep]:
        """Split `mirrors` into steps to bound memory use. `row_bytes` is the payload per row."""
        shards, max_row_count = self._client.shards, max(map(len, mirrors.values()), default=0)
        step_count = -(-max_row_count * row_bytes // _MAX_STEP_BYTES)
        chunks = {
            shard: _split_by_remainder(rows, step_count)
            for shard, rows in mirrors.items()
            if len(rows)
        }
        for step in range(step_count):
            step_mirrors = {
                shard: shard_chunks[step]
                for shard, shard_chunks in chunks.items()
                if len(shard_chunks[step])
            }
            masters = {
                shard: self._client.placement.get_masters(rows)
                for shard, rows in step_mirrors.items()
            }
            requested_rows = {
                master: [
                    step_mirrors[shard][masters[shard] == master]
                    if shard in step_mirrors
                    else NO_ROWS
                    for shard in shards
                ]
                for master in shards
            }
            yield ExchangeStep(step_mirrors, requested_rows)

    def merge_replicas(self, steps: Iterable[ExchangeStep]) -> None:
        """Average the replicas of each vertex in `steps`, which must list all of its mirrors."""
        submit = self._client.transport.submit_scatter
        for step in steps:
            sent = {
                shard: submit(shard, Request(ShardMerger.pack_mirrors, rows))
                for shard, rows in step.mirrors.items()
            }
            self._update_from_masters(step, sent)

    def fetch_masters(self, steps: Iterable[ExchangeStep]) -> None:
        """Overwrite the mirrors in `steps` with their master replicas."""
        for step in steps:
            self._update_from_masters(step, {})

    def find_mirrors(self, rows: np.ndarray) -> Mirrors:
        """Return the mirrors of `rows`, which must be distinct."""
        masters = self._client.placement.get_masters(rows)
        return {
            shard: rows[has_replica & (masters != shard)]
            for shard, has_replica in self._client.iter_replica_masks(rows)
        }

    def _update_from_masters(
        self, step: ExchangeStep, sent_batches: dict[int, Sequence[VectorBatch | None]]
    ) -> None:
        """Merge any `sent_batches` into the masters, then overwrite the mirrors in `step`."""
        responses: dict[int, list[VectorBatch | None]] = {shard: [] for shard in step.mirrors}
        for master, requested_rows in step.requested_rows.items():
            if requesters := [shard for shard in step.mirrors if len(requested_rows[shard])]:
                batches = self._client.transport.submit_scatter(
                    master,
                    Request(
                        ShardMerger.merge_mirrors,
                        requested_rows,
                        *(sent_batches[shard][master] for shard in requesters),
                    )
                    if sent_batches
                    else Request(ShardMerger.pack_masters, requested_rows),
                )
                for shard in requesters:
                    responses[shard].append(batches[shard])
        self._client.call_shards(
            {
                shard: Request(ShardMerger.overwrite_mirrors, *batches)
                for shard, batches in responses.items()
            }
        )


def _split_by_remainder(rows: np.ndarray, group_count: int) -> list[np.ndarray]:
    remainders = rows % group_count
    end_offsets = np.bincount(remainders, minlength=group_count).cumsum()
    return np.split(rows[np.argsort(remainders, kind="stable")], end_offsets[:-1])
