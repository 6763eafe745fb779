"""Loads settings. Precedence, highest first: flags, RIPPLEWALK_* variables, the file, defaults."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.keys import (
    PREFIX,
    Key,
    find_service_variables,
    parse_variable_name,
    resolve_key,
)
from ripplewalk.stream.config.parser import SettingsParser, set_nested_value
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.support.terminal import format_validation_message, set_log_level

DEFAULT_FILE = Path("config.yaml")
MAX_FILE_BYTES = 1 << 20

# Replacements for the pydantic error messages that name a Python class.
_MESSAGE_OVERRIDES = {
    "path_type": "expected a path",
    "model_type": "expected a mapping of settings",
}


def load_settings(
    config: Path | None = None,
    assignments: Sequence[str] = (),
    state: Path | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    parser = SettingsParser()
    values = _read_file(config or DEFAULT_FILE, parser) if config or DEFAULT_FILE.exists() else {}

    def apply_override(names: Key, text: str, origin: str) -> None:
        key, annotation = resolve_key(Settings, (), names, origin)
        set_nested_value(values, key, parser.parse_argument(text, annotation, key, origin))

    for name in sorted(environment.keys() - find_service_variables(environment)):
        if name.startswith(PREFIX) and environment[name] and (key := parse_variable_name(name)):
            apply_override(key, environment[name], name)
    for assignment in assignments:
        dotted_key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set {dotted_key}: expected key=value, such as dimensions=64")
        apply_override(tuple(dotted_key.strip().split(".")), text, "--set")
    if state:
        values["state"] = state
    settings = _validate_settings(values, parser)
    set_log_level(settings.log_level)
    return settings


def build_settings(config: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Apply the keyword arguments of a Python call to the file `config`. Unlike `load_settings`,
    read neither the environment nor the default file, and leave the log level unchanged."""
    parser = SettingsParser()
    values = _read_file(config, parser) if config else {}

    def apply_override(names: Key, value: Any) -> None:
        key, _ = resolve_key(Settings, (), names, "keyword argument")
        if isinstance(value, dict) and value:
            for name, child_value in value.items():
                apply_override((*key, str(name)), child_value)
        else:
            parser.origins[key] = "keyword argument"
            set_nested_value(values, key, value)

    for name, value in overrides.items():
        apply_override(tuple(name.split(".")), value)
    return _validate_settings(values, parser)


def _validate_settings(values: dict[str, Any], parser: SettingsParser) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        messages = (
            _format_validation_error(error_details, parser.origins)
            for error_details in error.errors()[:10]
        )
        raise UsageError("\n".join(dict.fromkeys(messages))) from None


def _read_file(path: Path, parser: SettingsParser) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the settings file {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} exceeds the settings file limit of {MAX_FILE_BYTES:,} bytes")
    values = parser.parse_yaml(content, Settings, (), path)
    if not isinstance(values, dict):
        raise UsageError(f"{path}: expected lines of `key: value`, with a space after the colon")
    return values


def _format_validation_error(error_details: Mapping[str, Any], origins: dict[Key, str]) -> str:
    """Format an error with the setting's key and origin. Omit the value, which may be a secret."""
    key = tuple(map(str, error_details["loc"]))
    prefixes = (key[:length] for length in range(len(key), 0, -1))
    origin = next((origins[prefix] for prefix in prefixes if prefix in origins), "")
    message = _MESSAGE_OVERRIDES.get(error_details["type"], error_details["msg"])
    message = format_validation_message(message)
    return ": ".join(filter(None, (origin, ".".join(key), message)))
