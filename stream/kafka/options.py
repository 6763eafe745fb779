"""Convert `kafka.options` into kafka-python arguments. Error messages omit option values."""

import difflib
import os
from pathlib import Path
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.kafka.auth import oauth
from ripplewalk.stream.kafka.auth.sasl import resolve_sasl_options
from ripplewalk.stream.kafka.settings import KafkaSettings

_DEFAULTS: dict[str, Any] = {
    **KafkaAdminClient.DEFAULT_CONFIG,
    **KafkaProducer.DEFAULT_CONFIG,
    **KafkaConsumer.DEFAULT_CONFIG,
    **dict.fromkeys(oauth.OPTIONS),
}
_RESERVED_OPTIONS = {
    "bootstrap_servers": "set kafka.brokers",
    "group_id": "set kafka.group",
    "auto_offset_reset": "set kafka.start or kafka.on_gap",
    "enable_auto_commit": "offsets are committed once they are stored",
    "allow_auto_create_topics": "a mistyped topic must not be created",
    **dict.fromkeys(
        ("group_instance_id", "partition_assignment_strategy"), "the group only elects a writer"
    ),
    **dict.fromkeys(
        ("key_deserializer", "value_deserializer", "key_serializer", "value_serializer"),
        "records are decoded by their topic's format",
    ),
    **dict.fromkeys(("ssl_ciphers", "ssl_crlfile"), "kafka-python 3.0 does not apply it"),
    **dict.fromkeys(("ssl_context", "selector", "metric_reporters"), "it takes a Python object"),
    "sasl_oauth_token_provider": "set sasl_oauth_token_url or sasl_oauth_token_file",
    **dict.fromkeys(("kafka_client", "transactional_id", "partitioner"), "ripplewalk sets it"),
}
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_FILE_OPTIONS = ("ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_crlfile")


def resolve_options(settings: KafkaSettings) -> dict[str, Any]:
    """Return the validated options for all client types, with secret references resolved."""
    options = {}
    for name, value in settings.options.items():
        try:
            _check_option_name(name)
            if value is not None:
                options[name] = _coerce_option_value(name, _resolve_reference(value))
        except ValueError as error:
            raise UsageError(f"kafka.options.{name}: {error}") from None
    protocol = options.get("security_protocol", "PLAINTEXT")
    _check_protocol(protocol, options)
    return resolve_sasl_options(options) if "SASL" in protocol else options


def _check_option_name(name: str) -> None:
    if name in _RESERVED_OPTIONS:
        raise ValueError(f"cannot be set here: {_RESERVED_OPTIONS[name]}")
    if name not in _DEFAULTS:
        close_matches = difflib.get_close_matches(name, _DEFAULTS, 1)
        hint = "".join(f". Try {match}" for match in close_matches)
        raise ValueError(f"not an option of kafka-python{hint}")


def _resolve_reference(value: Any) -> Any:
    match value:
        case {"env": name} if len(value) == 1:
            if str(name) not in os.environ:
                raise ValueError(f"environment variable {name} is not set")
            return os.environ[str(name)]
        case {"file": path} if len(value) == 1:
            try:
                return Path(str(path)).read_text("utf-8-sig").rstrip("\r\n")
            except OSError as error:
                raise ValueError(f"cannot read {path}: {error.strerror}") from None
            except UnicodeError:
                raise ValueError(f"{path} is not valid UTF-8") from None
        case dict():
            raise ValueError("expected a value, {env: NAME} or {file: PATH}")
    return value


def _coerce_option_value(name: str, value: Any) -> Any:
    default = _DEFAULTS[name]
    if name == "api_version":
        parts = value if isinstance(value, list | tuple) else str(value).split(".")
        if not all(str(part).isdecimal() for part in parts):
            raise ValueError("expected a version such as [2, 3]")
        return tuple(map(int, parts))
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise ValueError("expected true or false")
    elif isinstance(default, int | float) and (name, value) != ("acks", "all"):
        if not isinstance(value, int):
            raise ValueError("expected an integer")
    elif name in ("security_protocol", "sasl_mechanism"):
        return str(value).upper()
    elif name in _FILE_OPTIONS and not os.access(str(value), os.R_OK):
        raise ValueError("expected the path of a readable file")
    elif name.startswith(("sasl_", "ssl_", "client_")):
        if isinstance(value, bool | list):
            raise ValueError("expected a string: quote the value")
        return str(value)  # YAML parses a numeric password as a number
    return value


def _check_protocol(protocol: str, options: dict[str, Any]) -> None:
    """Validate `protocol`, and reject unused TLS and SASL options, which kafka-python ignores."""
    if protocol not in _PROTOCOLS:
        raise UsageError(f"kafka.options.security_protocol: expected {', '.join(_PROTOCOLS)}")
    for name in options:
        layer = name.partition("_")[0].upper()
        if layer in ("SSL", "SASL") and layer not in protocol:
            raise UsageError(
                f"kafka.options.{name} has no effect unless security_protocol includes {layer}"
            )
