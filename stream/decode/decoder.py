"""Decodes the Kafka records of one poll into events."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from ripplewalk.engine.events import Reject
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES, RecordParser
from ripplewalk.stream.decode.formats.json import JsonRecords
from ripplewalk.stream.decode.formats.text import TextRecords
from ripplewalk.stream.decode.registry.framing import SCHEMA_ID_HEADER, FramedRecords
from ripplewalk.stream.decode.rules import DecodeResult, RuleSet, merge_results
from ripplewalk.stream.decode.settings import SCHEMA_FORMATS, InputSettings


class Decoder:
    """Decodes the records of one topic.

    An invalid record produces a Reject instead of raising. Only RegistryUnavailable is raised,
    after which the caller can retry the same records.
    """

    def __init__(
        self, settings: InputSettings, ignore_ids: Iterable[str] = (), topic: str | None = None
    ) -> None:
        mapping = settings.get_topic_mapping(topic)
        self._rules = RuleSet(mapping, ignore_ids)
        self._skip_tombstones = mapping.tombstones == "skip"
        self._format: RecordParser | FramedRecords
        if mapping.format in SCHEMA_FORMATS:
            # The import is deferred so that other topics do not load Avro and Protobuf libraries.
            from ripplewalk.stream.decode.registry.topics import create_framed_parser

            self._format = create_framed_parser(mapping, settings.registry, topic)
        else:
            self._format = (JsonRecords if mapping.format == "json" else TextRecords)(mapping)

    def decode_records(
        self,
        values: Sequence[bytes | None],
        offsets: Sequence[int] | np.ndarray,
        timestamps: Sequence[int] | np.ndarray,
        header: Callable[[str], Sequence[bytes | None]] | None = None,
    ) -> DecodeResult:
        """Decode records of one partition, in order. `timestamps` are in ms, or -1 if absent.

        `header(name)` returns each record's header `name`, or None for a record without it.
        """
        offsets = np.asarray(offsets, np.int64)
        valid_values, valid_offsets, rejects = self._filter_records(values, offsets)
        if isinstance(self._format, FramedRecords):
            headers = header(SCHEMA_ID_HEADER) if header else []
            if headers and len(valid_offsets) < len(offsets):
                headers = [headers[index] for index in np.searchsorted(offsets, valid_offsets)]
            parts = self._format.parse_records(valid_values, valid_offsets, headers)
        else:
            parts = [self._format.parse_records(valid_values, valid_offsets)]
        parts[0].rejects += rejects
        decoded = merge_results([self._rules.convert_rows(rows) for rows in parts])
        events = decoded.events
        is_time_missing = np.isnan(events.time)
        if is_time_missing.any():
            seconds = np.asarray(timestamps, np.float64)
            seconds = np.where(seconds >= 0, seconds / 1000, np.nan)
            events.time[is_time_missing] = seconds[
                np.searchsorted(offsets, events.offset[is_time_missing])
            ]
        return decoded

    def _filter_records(
        self, values: Sequence[bytes | None], offsets: np.ndarray
    ) -> tuple[Sequence[bytes], np.ndarray, list[Reject]]:
        non_null = cast(Sequence[bytes], values)
        if all(values) and max(map(len, non_null), default=0) <= MAX_RECORD_BYTES:
            return non_null, offsets, []
        valid_indexes, rejects = [], []
        for index, (value, offset) in enumerate(zip(values, offsets.tolist(), strict=True)):
            if value is None:
                if not self._skip_tombstones:
                    rejects.append(Reject(offset, "the record has a null value", b""))
            elif len(value) > MAX_RECORD_BYTES:
                reason = f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB"
                rejects.append(Reject(offset, reason, value))
            else:
                valid_indexes.append(index)
        return [non_null[index] for index in valid_indexes], offsets[valid_indexes], rejects
