"""Treats the edge attributes of a networkx edge list as the columns of a table."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.tables.usage import ColumnUsage

# Matches a key and its value in a dictionary's repr. A wrapper such as np.float64() is skipped.
DICT_ITEM = re.compile(rb"""['"]([^'"]*)['"]: *(?:[\w.]+\((?=[^,]*\)))?(['"].*?['"]|[^,)}]*)""")


def parse_attributes(lines: Iterable[str]) -> list[dict[str, str]]:
    """Return the attributes on each line of a networkx edge list, with the values as text."""
    items = (DICT_ITEM.findall(line.partition("{")[2].encode()) for line in lines)
    return [{key.decode(): value.decode().strip("'\"") for key, value in row} for row in items]


def check_edge_attributes(
    location: str, attributes: Sequence[Mapping[Any, Any]], settings: InputSettings
) -> ColumnUsage:
    """Return the usage of `attributes`. Raise UsageError if an unused one reverses edges."""
    keys, rule = (
        list(dict.fromkeys(key for row in attributes for key in row)),
        settings.get_rules()[0],
    )
    indexes = {rule.src: 0, rule.dst: 1}
    for index, key in enumerate(keys, 2):
        for field in filter(None, (rule.weight, rule.time)):
            if str(key).lower() == field.lower():
                indexes.setdefault(field, index)
    usage = ColumnUsage(["", "", *map(str, keys)], indexes, settings, supports_op=False)
    usage.check_columns(location, lambda index: [row.get(keys[index - 2]) for row in attributes])
    return usage
