"""Encodes events as the records that `feed` sends, in the format of the topic's mapping."""

import math
from typing import Any

import msgspec

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import ADD, ERASE, Events
from ripplewalk.stream.decode.settings import SCHEMA_FORMATS, InputSettings
from ripplewalk.stream.decode.values import UNITS_PER_SECOND, format_value

_DEFAULT_RELATION_AND_SCALE = None, 1.0  # the default (relation, weight_scale) of a mapping


class Encoder:
    """Encodes one record per event. Records may be packed by joining them with newlines."""

    def __init__(self, settings: InputSettings, topic: str | None = None) -> None:
        self._mapping = settings.get_topic_mapping(topic)
        if self._mapping.format in SCHEMA_FORMATS or len(self._mapping.get_rules()) > 1:
            raise UsageError(
                "feed cannot write Avro, JSON Schema, Protobuf or several edges per record, which "
                f"topic {topic} is configured for: feed a topic with the default mapping "
                "(input.topics.NAME: {})"
            )
        self._rule = rule = self._mapping.get_rules()[0]
        self._ops = [
            values[0] if values else None for values in (rule.add, rule.remove, rule.erase)
        ]
        self._is_nested = any("." in name for name in self._mapping.get_fields())
        # The daemon adds the topic's prefixes when it reads a record. If reading the file has
        # already added the same prefix, it is stripped here so that no id is prefixed twice.
        self._src_prefix_length, self._dst_prefix_length = (
            len(getattr(rule, attribute))
            if all(
                getattr(other, attribute) == getattr(rule, attribute)
                for other in settings.get_rules()
            )
            else 0
            for attribute in ("src_prefix", "dst_prefix")
        )

    def encode_events(self, events: Events) -> list[bytes]:
        encode_event = self._encode_text if self._mapping.format == "text" else self._encode_json
        return list(
            map(
                encode_event,
                [vertex_id[self._src_prefix_length :] for vertex_id in events.src]
                if self._src_prefix_length
                else events.src,
                [vertex_id[self._dst_prefix_length :] for vertex_id in events.dst]
                if self._dst_prefix_length
                else events.dst,
                events.weight.tolist(),
                (events.time * UNITS_PER_SECOND[self._rule.time_unit]).tolist(),
                events.op.tolist(),
                strict=True,
            )
        )

    def _encode_json(self, src: str, dst: str, weight: float, time: float, op: int) -> bytes:
        rule = self._rule
        record: dict[str, Any] = {rule.src: src}
        if op != ERASE:
            record[rule.dst] = dst
        if weight != 1 and rule.weight:
            record[rule.weight] = weight
        if rule.time and not math.isnan(time):
            record[rule.time] = time
        op_value = self._ops[op]
        if op != ADD or (op_value != "add" and rule.op):
            if op_value is None or rule.op is None:
                raise RipplewalkError(
                    f"the topic's mapping has no op for the event of {format_value(src)}"
                )
            record[rule.op] = op_value
        return msgspec.json.encode(_nest_dotted_keys(record) if self._is_nested else record)

    def _encode_text(self, src: str, dst: str, weight: float, time: float, op: int) -> bytes:
        separator = self._mapping.separator or "\t"
        if op != ADD or any(
            vertex_id != vertex_id.strip() or not set(vertex_id).isdisjoint(f"{separator}\t\r\n")
            for vertex_id in (src, dst)
        ):
            raise RipplewalkError(
                f"the text format cannot encode the event {format_value((src, dst))}: use json"
            )
        numbers = [weight] if math.isnan(time) else [weight, time]
        return separator.join([src, dst, *map(repr, numbers)]).encode()


def get_feed_settings(settings: InputSettings, topic: str) -> InputSettings:
    """Return the settings with which `feed` reads its file. Records carry no relation or scale:
    the topic's mapping supplies both, so the file's weights must not be scaled."""
    file_options, *other_options = {
        (rule.relation, rule.weight_scale) for rule in settings.get_rules()
    }
    target = settings.get_topic_mapping(topic).get_rules()[0]
    if other_options or (
        file_options != _DEFAULT_RELATION_AND_SCALE
        and (target.relation, target.weight_scale) == _DEFAULT_RELATION_AND_SCALE
    ):
        raise UsageError(
            f"feed would lose the file's relation or weight_scale: topic {topic} takes both from "
            "its own mapping. Set them in that mapping, and feed one relation at a time"
        )
    unscaled = {"weight_scale": 1.0}
    edges = [rule.model_copy(update=unscaled) for rule in settings.edges]
    return settings.model_copy(update=unscaled | {"edges": edges})


def _nest_dotted_keys(flat: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        inner = record
        for key in parents:
            inner = inner.setdefault(key, {})
        inner[leaf] = value
    return record
