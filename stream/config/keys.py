"""Resolves a dotted key or an environment variable name to a declared setting and its type."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.settings import Settings

log = logging.getLogger(__name__)

PREFIX = "RIPPLEWALK_"
Key = tuple[str, ...]
_SERVICE_SUFFIXES = r"SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?"


def iter_declared_fields(
    section: type[BaseModel] = Settings, key: Key = ()
) -> Iterator[tuple[Key, Any]]:
    """Yield the key and pydantic field of every setting and section, in declaration order."""
    for name, field in section.model_fields.items():
        yield (*key, name), field
        if subsection := get_section_model(field.annotation):
            yield from iter_declared_fields(subsection, (*key, name))


def get_section_model(annotation: Any) -> type[BaseModel] | None:
    return next(
        (
            member_type
            for member_type in get_member_types(annotation)
            if is_subtype(member_type, BaseModel)
        ),
        None,
    )


def get_member_types(annotation: Any) -> list[Any]:
    """Return the member types of `annotation`, unwrapping Annotated and unions."""
    if get_origin(annotation) is Annotated:
        return get_member_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [
            member_type
            for member in get_args(annotation)
            for member_type in get_member_types(member)
        ]
    return [annotation]


def is_subtype(member_type: Any, base: type | tuple[type, ...]) -> bool:
    member_type = get_origin(member_type) or member_type
    return isinstance(member_type, type) and issubclass(member_type, base)


def get_element_type(annotation: Any, container: type | tuple[type, ...]) -> Any:
    """Return the value type of the `container` type in `annotation`, or None if it has none."""
    for member_type in get_member_types(annotation):
        if is_subtype(member_type, container):
            return next((arg for arg in reversed(get_args(member_type)) if arg is not ...), Any)
    return None


def resolve_key(annotation: Any, key: Key, names: Sequence[str], origin: str) -> tuple[Key, Any]:
    """Return the key and type at the path `names` below `key`, whose type is `annotation`."""
    for name in names:
        if section := get_section_model(annotation):
            fields = {
                field.alias or field_name: field
                for field_name, field in section.model_fields.items()
            }
            if (field_name := name.lower().replace("-", "_")) not in fields:
                raise UsageError(f"{origin}: {_format_unknown_setting(key, name, fields)}")
            key, annotation = (*key, field_name), fields[field_name].annotation
        else:
            key, annotation = (*key, name), get_element_type(annotation, dict) or Any
    return key, annotation


def _format_unknown_setting(parent: Key, name: str, siblings: Mapping[str, Any]) -> str:
    dotted_key = ".".join((*parent, name))
    known_keys = [".".join(key) for key, _ in iter_declared_fields()]
    suffix_matches = [other for other in known_keys if other.endswith(f".{name}")]
    known_keys += [".".join((*parent, sibling)) for sibling in siblings]
    prefix_matches = [other for other in known_keys if other.startswith(dotted_key)]
    suggestions = (
        difflib.get_close_matches(dotted_key, known_keys, 1, 0.8)
        or suffix_matches
        or prefix_matches
    )
    return f"unknown setting {dotted_key}" + (
        f". Did you mean {suggestions[0]}?" if suggestions else ""
    )


def find_service_variables(environment: Mapping[str, str]) -> set[str]:
    """Return the variables that Kubernetes injects for Services, detected by NAME_SERVICE_HOST.

    NAME_PORT is included only if its value is a URL, because a number is the user's own setting.
    """
    names: set[str] = set()
    for host_variable in environment:
        if host_variable.startswith(PREFIX) and host_variable.endswith("_SERVICE_HOST"):
            service = host_variable.removesuffix("_SERVICE_HOST")
            pattern = re.compile(f"{re.escape(service)}_(?:{_SERVICE_SUFFIXES})")
            names.update(filter(pattern.fullmatch, environment))
            if environment.get(f"{service}_PORT", "").startswith(("tcp://", "udp://", "sctp://")):
                names.add(f"{service}_PORT")
    return names


def parse_variable_name(variable: str) -> Key | None:
    """Return the key that `variable` sets, or None. One or two underscores represent each dot."""
    name = variable.removeprefix(PREFIX).lower()
    if "__" in name:
        return tuple(name.split("__"))
    keys = {"_".join(key): (key, field) for key, field in iter_declared_fields()}
    if name in keys:
        return keys[name][0]
    for prefix, (key, field) in keys.items():
        if name.startswith(f"{prefix}_") and get_element_type(field.annotation, dict):
            return (*key, name.removeprefix(f"{prefix}_"))
    if suggestions := difflib.get_close_matches(name, keys, 1, 0.8):
        raise UsageError(
            f"{variable}: unknown setting. Did you mean {PREFIX}{suggestions[0].upper()}?"
        )
    log.warning("%s is not a setting, and is ignored", variable)
    return None
