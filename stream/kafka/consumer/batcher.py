"""Convert one topic's records into batches, and pause the topic if its circuit breaker trips."""

import time
from dataclasses import replace

import numpy as np

from ripplewalk.engine.events import ERASE, Batch, Events
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.kafka.consumer.circuit_breaker import (
    REJECT_THRESHOLD,
    WINDOW_SIZE,
    CircuitBreaker,
)
from ripplewalk.stream.kafka.consumer.cursor import Cursor, Position
from ripplewalk.stream.kafka.consumer.end_positions import parse_end_positions
from ripplewalk.stream.kafka.consumer.records import Records
from ripplewalk.stream.kafka.producer.dead_letters import DeadLetterProducer
from ripplewalk.stream.support.cutoff import Cutoff

_NO_EVENTS = Events.from_columns([], [])


def _create_empty_batch(source: str, position: Position | None) -> Batch:
    return Batch(source, _NO_EVENTS, position, read_at=time.monotonic(), timestamps=np.empty(0))


def create_position_batch(cursor: Cursor) -> Batch:
    """Return a batch with no events that stores the position of `cursor`."""
    cursor.is_stored = True
    return _create_empty_batch(cursor.source, cursor.get_position())


def decode_records(decoder: Decoder, cursor: Cursor, records: Records) -> Batch:
    """Decode `records` into a batch of events and rejects, without a position."""
    if not records:
        return _create_empty_batch(cursor.source, None)
    events, rejects, ignored = decoder.decode_records(
        records.values, records.offsets, records.timestamps, records.get_header_values
    )
    indices = np.searchsorted(records.offsets, events.offset)
    min_timestamps = cursor.get_min_timestamps(records)
    return Batch(
        cursor.source,
        events,
        None,
        rejects,
        ignored,
        time.monotonic(),
        records.ordering_times[indices],
        min_timestamps=None if min_timestamps is None else min_timestamps[indices],
        end_positions=parse_end_positions(records) if ERASE in events.op else {},
    )


class Batcher:
    def __init__(
        self,
        decoder: Decoder,
        dead_letters: DeadLetterProducer | None,
        pauses_on_flood: bool,
        cutoff: Cutoff | None = None,
    ) -> None:
        self.cursors: dict[int, Cursor] = {}  # keyed by partition number
        self.pause_reason: str | None = None  # set when the circuit breaker trips
        self._decoder, self._cutoff = decoder, cutoff
        self._dead_letters = dead_letters
        self._breaker = CircuitBreaker() if pauses_on_flood else None

    def decode_unapplied_records(self, cursor: Cursor, records: Records) -> Batch:
        """Decode the records that have not been applied yet, without moving the cursor."""
        records = records[records.offsets >= cursor.next_offset]
        batch = decode_records(self._decoder, cursor, cursor.select_unapplied_records(records))
        batch = self._cutoff.clear_invalid_times(batch) if self._cutoff else batch
        return (
            batch.select_events(~cursor.get_split_masks(batch.events)[0]) if cursor.split else batch
        )

    def build_batches(self, cursor: Cursor, records: Records, batch: Batch) -> list[Batch]:
        """Advance the cursor past the records, to the first event after the cutoff, or to the
        first reject that trips the breaker.

        `batch` is the decoded form of `records`. If this raises, the cursor is unchanged."""
        partition, next_offset = (
            cursor.partition.partition,
            max(int(records.offsets[-1]) + 1, cursor.next_offset),
        )
        records = records[records.offsets >= cursor.next_offset]
        if cursor.is_applied_before(
            next_offset
        ):  # the records were refetched only for verification
            cursor.advance_offset(next_offset)
            return []
        full_batch, cutoff_index = batch, None
        if self._cutoff:
            # The next fetch's records are unknown, so assume that their event times are past.
            is_followed = next_offset < (
                cursor.end_offset or 0
            ) and self._cutoff.is_first_future_record_last(batch)
            self._cutoff.find_invalid_times(batch, is_followed=is_followed)
            full_batch = batch = self._cutoff.clear_invalid_times(batch)
            self._cutoff.check_order(cursor.source, batch.events)
            if (cutoff_index := self._cutoff.find_first_later_event(batch.events)) is not None:
                next_offset = int(batch.events.offset[cutoff_index])
                records = records[records.offsets < next_offset]
                batch = self.decode_unapplied_records(cursor, records)
        rejected = _find_fully_rejected_records(records, batch)
        rewind_offsets = (
            self._breaker.find_rewind_offsets(partition, rejected) if self._breaker else {}
        )
        if rewind_offsets:
            next_offset = max(rewind_offsets[partition], cursor.next_offset)
            example = next(reject for reject in batch.rejects if reject.offset >= next_offset)
            records = records[records.offsets < next_offset]
            batch = self.decode_unapplied_records(cursor, records)
            rejected = _find_fully_rejected_records(records, batch)
        # Rejects before cursor.read were counted and dead-lettered when they were first read.
        rejects = [reject for reject in batch.rejects if reject.offset >= cursor.read_offset]
        batch = replace(batch, rejects=rejects, reread_before=cursor.read_offset)
        if rejects and self._dead_letters:
            rejected_records = records[
                np.isin(records.offsets, [reject.offset for reject in rejects])
            ]
            applied_offsets = set(batch.events.offset.tolist())
            self._dead_letters.send_rejects(
                cursor.partition, rejected_records.to_records(), rejects, applied_offsets
            )
        if self._breaker:
            self._breaker.record_batch(partition, len(records), rejected)
        cursor.record_checksum(records)
        cursor.advance_offset(next_offset, len(records), rejected)
        if cutoff_index is not None and not rewind_offsets:
            batch = _stop_at_cutoff(cutoff_index, full_batch, batch, cursor)
        for partition_id, offset in rewind_offsets.items():
            self.cursors[partition_id].offset = min(self.cursors[partition_id].offset, offset)
        if rewind_offsets:
            self.pause_reason = (
                f"topic {cursor.partition.topic} is paused: {REJECT_THRESHOLD} or more of its last"
                f" {WINDOW_SIZE:,} records were rejected ({cursor.source} at offset"
                f" {example.offset}: {example.reason}). Correct the mapping and restart to reread"
                " them, or skip them with kafka.on_flood=skip"
            )
        cursor.is_stored = True
        batch = replace(batch, position=cursor.get_position())
        return [
            batch,
            *(
                create_position_batch(self.cursors[other_id])
                for other_id in rewind_offsets
                if other_id != partition
            ),
        ]


def _stop_at_cutoff(cutoff_index: int, full_batch: Batch, prefix: Batch, cursor: Cursor) -> Batch:
    """Stop `cursor` at event `cutoff_index` of `full_batch`. Return `prefix`, the batch of earlier
    records, extended with the preceding events of the same record if that has several."""
    cursor.stopped_at = float(full_batch.events.time[cutoff_index])
    # A rejected record that is being reread is never split.
    if (
        partial_count := cutoff_index - len(prefix.events)
    ) and cursor.next_offset >= cursor.read_offset:
        cursor.split = [
            cursor.next_offset,
            partial_count + (cursor.split[1] if cursor.split else 0),
        ]
        selected = full_batch.select_events(slice(cutoff_index))
        return replace(
            prefix,
            events=selected.events,
            timestamps=selected.timestamps,
            min_timestamps=selected.min_timestamps,
        )
    return prefix


def _find_fully_rejected_records(records: Records, batch: Batch) -> dict[int, int]:
    """Return the offsets of the records that produced a reject and no event, by record index."""
    if not batch.rejects:
        return {}
    offsets = np.setdiff1d([reject.offset for reject in batch.rejects], batch.events.offset)
    indices = np.searchsorted(records.offsets, offsets)
    return dict(zip(indices.tolist(), offsets.tolist(), strict=True))
