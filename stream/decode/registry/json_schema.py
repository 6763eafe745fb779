"""Decodes JSON with a JSON Schema, which supplies field types. Records are not validated."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from ripplewalk.stream.decode.formats.connect_types import LogicalType, build_converters
from ripplewalk.stream.decode.formats.entries import InvalidRecordError
from ripplewalk.stream.decode.formats.json import JsonRecords
from ripplewalk.stream.decode.registry.client import Schema
from ripplewalk.stream.decode.settings import RecordMapping


def create_json_schema_parser(mapping: RecordMapping, schema: Schema) -> JsonRecords:
    try:
        texts = schema.references | {"": schema.text}
        documents = {name: json.loads(text) for name, text in texts.items()}
        field_converters = build_converters(
            mapping, lambda path: _SchemaTraversal(documents).find_types("", documents[""], path)
        )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidRecordError(f"the JSON Schema is not valid: {error}") from None
    return JsonRecords(mapping, field_converters)


class _SchemaTraversal:
    """A traversal that finds one field through $ref and combinators, with cycle detection."""

    def __init__(self, documents: dict[str, Any]) -> None:
        self._documents = documents
        self._visited: set[tuple[int, int]] = set()

    def find_types(self, document: str, node: Any, path: list[str]) -> Iterator[LogicalType]:
        if not isinstance(node, dict) or (id(node), len(path)) in self._visited:
            return
        self._visited.add((id(node), len(path)))
        if "$ref" in node:
            yield from self.find_types(*self._resolve_reference(document, node["$ref"]), path)
        for keyword in ("oneOf", "anyOf", "allOf"):
            for branch in node.get(keyword, ()):
                yield from self.find_types(document, branch, path)
        if path:
            yield from self.find_types(document, node.get("items"), path)
            yield from self.find_types(document, node.get("properties", {}).get(path[0]), path[1:])
        elif node.get("type", "null") != "null":
            yield LogicalType.from_schema(node.get("title"), node.get("connect.parameters"))

    def _resolve_reference(self, document: str, reference: str) -> tuple[str, Any]:
        """Return the document and node that a $ref points to. Remote URLs are never fetched."""
        name, _, pointer = reference.partition("#")
        if name:
            document = name if name in self._documents else urljoin(document, name)
        node = self._documents.get(document)
        for key in unquote(pointer).split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return document, node
