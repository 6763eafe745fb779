"""Formats whose records name their schema: Avro, JSON Schema and Protobuf."""

from ripplewalk.engine.errors import RipplewalkError


class RegistryUnavailable(RipplewalkError):
    """A schema request to the registry failed. The records may be valid and should be retried."""
