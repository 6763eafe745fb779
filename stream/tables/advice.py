"""Formats the options that an error message suggests, for a shell or as Python arguments."""

import re
import shlex
from contextlib import suppress
from json import dumps
from typing import Any

import yaml

# A shell word, without the punctuation of the sentence around it.
_WORD = r"""(?:'[^']*'|"'"|[^\s,.;'"\\]|[,.](?=[\w-]))+"""
_SETTING = rf"(?:--set (?='?[\w.]+=)|(?<!\S)(?=(?:input|graph)\.\w+=))({_WORD})"
_COLUMNS = rf"--columns(?: (?=\S*,[\w-])({_WORD}))?"
_OPTION = re.compile(rf"{_SETTING}|{_COLUMNS}")
_OPTIONS = re.compile(rf"(?:{_OPTION.pattern})(?: (?:{_OPTION.pattern}))*")
_CONSTANTS = {"null": "None", "true": "True", "false": "False"}


def format_assignment(key: str, value: str) -> str:
    """Return the shell-quoted option that sets input.`key`."""
    return f"--set {shlex.quote(f'input.{key}={value}')}"


def format_list_assignment(key: str, values: list[str]) -> str:
    return format_assignment(key, f"[{','.join(map(_quote_yaml, values))}]")


def _quote_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"[-+]?\w[\w.]*", text) and text.lower() != "null"
    return text if is_plain else '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def to_python_advice(message: str) -> str:
    """Replace `--set a.b=V` with `a={"b": "V"}`, and `--columns X` with `columns="X"`."""
    return _OPTIONS.sub(_format_keyword_arguments, message)


def _format_keyword_arguments(match: re.Match[str]) -> str:
    """Merge consecutive settings of one section, because a keyword cannot be repeated."""
    arguments: dict[str, Any] = {}
    for setting, columns in _OPTION.findall(match[0]):
        word = "".join(shlex.split(setting or columns))
        if not setting:
            arguments["columns"] = word and dumps(word, ensure_ascii=False)
            continue
        path, _, value = word.partition("=")
        *section_names, key = path.split(".")
        section = arguments
        for name in section_names:
            section = section.setdefault(name, {})
        section[key] = _format_value(value)
    return ", ".join(f"{name}={_format_section(value)}" for name, value in arguments.items())


def _format_section(value: dict[str, Any] | str) -> str:
    if isinstance(value, str):
        return value
    return "{" + ", ".join(f'"{key}": {_format_section(v)}' for key, v in value.items()) + "}"


def _format_value(value: str) -> str:
    if re.fullmatch(r"-?\d+(\.\d+)?", value):
        return value
    with suppress(yaml.YAMLError):
        if value.startswith("["):
            return dumps(yaml.load(value, yaml.BaseLoader), ensure_ascii=False)
    return _CONSTANTS.get(value) or dumps(value, ensure_ascii=False)
