"""Parses YAML into setting values, and records the origin of each for error messages.

YAML's implicit typing converts the id 007 to 7 and the id no to false. Scalars are therefore
loaded as strings, and converted according to each setting's declared type.
"""

import os
import re
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import SecretStr

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.keys import (
    Key,
    get_element_type,
    get_member_types,
    get_section_model,
    is_subtype,
    resolve_key,
)

MAX_VALUES = 100_000  # the maximum number of values after YAML aliases are expanded


class SettingsParser:
    def __init__(self) -> None:
        # The origin of each key (a file and line, a variable or a flag), for error messages.
        self.origins: dict[Key, str] = {}
        self._seen_keys: set[Key] = set()  # keys seen in the current YAML document
        self._value_count = 0

    def parse_argument(self, text: str, annotation: Any, key: Key, origin: str) -> Any:
        """Parse a flag or variable value, as YAML only if `text` starts with a quote or bracket.

        Other text is used verbatim, because a password or a prefix may contain `:` or `#`.
        """
        self.origins[key] = origin
        is_string_only = all(
            is_subtype(member_type, (str, SecretStr, NoneType))
            for member_type in get_member_types(annotation)
        )
        if text.startswith(("'", '"') if is_string_only else ("'", '"', "[", "{")):
            return self.parse_yaml(text, annotation, key, origin)
        return _parse_scalar(text.strip() or text, annotation, quoted=False)

    def parse_yaml(
        self, content: bytes | str, annotation: Any, key: Key, origin: Path | str
    ) -> Any:
        self._seen_keys.clear()
        try:
            node = yaml.compose(content, yaml.BaseLoader)
            return {} if node is None else self._parse_node(node, annotation, key, origin)
        except yaml.MarkedYAMLError as error:
            # PyYAML's message quotes the line, which may contain a secret.
            location = _format_location(origin, error.problem_mark)
            hint = ". Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
            raise UsageError(f"{location}: not valid YAML: {error.problem}{hint}") from None
        except yaml.YAMLError:
            raise UsageError(f"{origin}: not valid UTF-8 text. Save it as UTF-8") from None
        except RecursionError:
            raise UsageError(f"{origin}: values are nested too deeply") from None

    def _parse_node(self, node: yaml.Node, annotation: Any, key: Key, origin: Path | str) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise UsageError(f"{origin}: exceeds the limit of {MAX_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode):
            return _parse_scalar(node.value, annotation, quoted=bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            element = get_element_type(annotation, (list, tuple)) or Any
            items = enumerate(node.value)
            return [
                self._parse_node(item, element, (*key, str(index)), origin) for index, item in items
            ]
        values: dict[str, Any] = {}
        for name, value in node.value:
            location = _format_location(origin, name.start_mark)
            if not isinstance(name, yaml.ScalarNode):
                raise UsageError(f"{location}: expected the name of a setting")
            # Dots separate keys only in a section. Elsewhere they are literal, as in topic names.
            names = name.value.split(".") if get_section_model(annotation) else [name.value]
            child_key, child_annotation = resolve_key(annotation, key, names, location)
            if child_key in self._seen_keys:
                raise UsageError(f"{location}: duplicate key {'.'.join(child_key)}")
            self._seen_keys.add(child_key)
            self.origins[child_key] = location
            parsed = self._parse_node(value, child_annotation, child_key, origin)
            set_nested_value(values, child_key[len(key) :], parsed)
        return values


def _format_location(origin: Path | str, mark: Any) -> str:
    return f"{origin}, line {mark.line + 1}" if isinstance(origin, Path) else origin


def set_nested_value(values: dict[str, Any], key: Key, value: Any) -> None:
    """Set a nested key. Two dicts are merged, and any other value replaces the old one."""
    for name in reversed(key[1:]):
        value = {name: value}
    if isinstance(value, dict) and isinstance(existing := values.get(key[0]), dict):
        for name, child_value in value.items():
            set_nested_value(existing, (name,), child_value)
    else:
        values[key[0]] = value


def _parse_untyped_scalar(text: str) -> Any:
    """Convert untyped `text` to a number, bool or None, but only if the conversion is lossless."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*[1-9]|\.0)?|true|false|null", text, re.IGNORECASE):
        return yaml.safe_load(text.lower())
    return text


def _parse_scalar(text: str, annotation: Any, quoted: bool) -> Any:
    choices = get_member_types(annotation)
    if Any in choices:
        return text if quoted else _parse_untyped_scalar(text)
    literals = [
        literal
        for member_type in choices
        if get_origin(member_type) is Literal
        for literal in get_args(member_type)
    ]
    if text.lower() in literals:
        return text.lower()
    accepts_string = any(is_subtype(member_type, (str, SecretStr)) for member_type in choices)
    null_literals = ["", "~", "null"]
    if not accepts_string and bool not in choices:
        null_literals += ["none", "off"]
    if not quoted and text.lower() in null_literals:
        if NoneType in choices:
            return None
        if get_section_model(annotation) or get_element_type(annotation, dict):
            return {}
    if not accepts_string and (element := get_element_type(annotation, (list, tuple))):
        items = [text] if quoted else [item.strip() for item in text.split(",") if item.strip()]
        return [_parse_scalar(item, element, quoted) for item in items]
    if any(is_subtype(member_type, Path) for member_type in choices):
        if not text or (text == "null" and not quoted):  # pydantic would convert "" to Path(".")
            return None
        return os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on ~unknown)
    return text
