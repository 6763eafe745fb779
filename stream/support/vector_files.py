"""Parsers for files of vectors. Each raises ValueError if its file is malformed."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np


def read_json_ids(file: BinaryIO) -> list[str]:
    """Read a JSON array of ids, such as the ids.json of a snapshot."""
    if not isinstance(ids := json.load(file), list):
        raise ValueError("ids.json must be a list, with the id of each row in order")
    return list(map(str, ids))


def convert_list_column(column: Any) -> np.ndarray:
    """Convert an Arrow column of equal-length lists to a writable matrix."""
    import pyarrow.compute as pc

    lengths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(lengths) != 1 or lengths == [None]:
        raise ValueError(f"expected vectors of one length, got lengths {lengths[:5]}")
    values = np.require(pc.list_flatten(column).to_numpy(), requirements="W")
    return values.reshape(len(column), lengths[0])


def read_word2vec_text(file: BinaryIO) -> tuple[list[str], np.ndarray]:
    """Return the words and the vectors, and close `file`. The header line is optional."""
    words = []

    def iterate_numeric_fields(lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            word, *rest = line.replace("\t", " ").strip(" \n").split(" ", 1)
            if not rest:
                raise ValueError(f"expected a space-separated id and numbers, got {line[:40]!r}")
            words.append(word)
            yield rest[0]

    with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        lines = (line for line in text if line.strip())
        if not (first_line := next(lines, "")):
            raise ValueError("the file is empty")
        has_header = len(fields := first_line.split()) == 2 and all(map(str.isdecimal, fields))
        body = lines if has_header else chain([first_line], lines)
        vectors = np.loadtxt(iterate_numeric_fields(body), np.float32, comments=None, ndmin=2)
    if has_header and vectors.shape != tuple(map(int, fields)):
        raise ValueError(f"the header declares shape {' by '.join(fields)}, got {vectors.shape}")
    return words, vectors


def read_word2vec_binary(file: BinaryIO) -> tuple[list[str], np.ndarray]:
    """Return the words and the vectors."""
    data = file.read()
    if not (header := re.match(rb" *(\d+)[ \t]+(\d+)[ \r]*\n", data)):
        raise ValueError("the first line is not a word2vec header (vector count and dimensions)")
    offset, (count, dimensions) = header.end(), map(int, header.groups())
    words: list[str] = []
    values = bytearray()
    for _ in range(count):
        end = data.find(b" ", offset)
        if end < 0 or end + 1 + 4 * dimensions > len(data) or dimensions < 1:
            raise ValueError(f"the file ends after {len(words):,} of {count:,} vectors")
        words.append(data[offset:end].lstrip(b"\n").decode())
        values += data[end + 1 : (offset := end + 1 + 4 * dimensions)]
    if data[offset:].strip():
        raise ValueError(
            f"the file contains more than the {count:,} vectors declared in its header"
        )
    return words, np.frombuffer(values, "<f4").reshape(-1, dimensions)
