"""Builds a topic's parser from its framing, schema source and format."""

from functools import lru_cache
from uuid import UUID

from ripplewalk.stream.decode.formats.entries import InvalidRecordError, RecordParser
from ripplewalk.stream.decode.registry import descriptors
from ripplewalk.stream.decode.registry.avro import AvroRecords
from ripplewalk.stream.decode.registry.client import RegistryClient, Schema
from ripplewalk.stream.decode.registry.framing import Frame, FramedRecords
from ripplewalk.stream.decode.registry.json_schema import create_json_schema_parser
from ripplewalk.stream.decode.registry.protobuf import ProtobufRecords
from ripplewalk.stream.decode.settings import RecordMapping, RegistrySettings

_SCHEMA_CACHE_SIZE = 1000


def create_framed_parser(
    mapping: RecordMapping, settings: RegistrySettings, topic: str | None
) -> FramedRecords:
    if mapping.descriptor_file:
        return _create_descriptor_file_parser(mapping)
    registry = RegistryClient(settings)
    subject = mapping.subject or (topic and f"{topic}-value")

    # A failure is not cached, because an unknown id may be registered later.
    @lru_cache(_SCHEMA_CACHE_SIZE)
    def get_schema(schema_id: int | UUID) -> Schema:
        return registry.fetch_schema(schema_id, subject, mapping.format)

    @lru_cache(_SCHEMA_CACHE_SIZE)
    def get_parser(frame: Frame) -> RecordParser:
        schema = get_schema(frame.schema_id)
        if mapping.format == "protobuf":
            file = descriptors.load_registry_descriptor(schema)
            return ProtobufRecords(mapping, descriptors.get_message_type(file, frame.indexes))
        return (AvroRecords if mapping.format == "avro" else create_json_schema_parser)(
            mapping, schema
        )

    return FramedRecords(get_parser, has_indexes=mapping.format == "protobuf")


def _create_descriptor_file_parser(mapping: RecordMapping) -> FramedRecords:
    """Build a parser for which frames are optional: no Protobuf message starts with 0 or 1."""
    message = descriptors.load_file_descriptor(str(mapping.descriptor_file), str(mapping.message))
    records = ProtobufRecords(mapping, message)

    def get_parser(frame: Frame) -> RecordParser:
        actual = descriptors.get_message_type(message.file, frame.indexes).full_name
        if actual != message.full_name:
            raise InvalidRecordError(f"message type is {actual}, expected {message.full_name}")
        return records

    return FramedRecords(get_parser, has_indexes=True, unframed=records)
