"""Stores the newest rejected records, capped in number and size so they cannot fill the disk."""

import json
import re
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from functools import cache
from itertools import compress
from typing import Any

import msgspec

from ripplewalk.engine.events import Reject

MAX_REJECTS = 10_000
MAX_BYTES = 2 << 20
MAX_RAW_BYTES = 1024
MAX_REASON_CHARACTERS = 300
REDACTED_REASON = "the record is invalid and names an erased vertex, so its content is not kept"
_LONG_ID_BYTES = 8
_QUOTED = re.compile(r"(?<!\w)['\"].*", re.DOTALL)  # the closing quote may be truncated
_PATTERN_BYTES = 8192  # id bytes per pattern; much larger patterns overflow RE2's cache
# A run of JSON escapes is decoded together, so that a surrogate pair yields one character.
_JSON_ESCAPES = re.compile(rb'(?:\\u[0-9A-Fa-f]{4}|\\["\\/bfnrt])+')
# Each pattern matches the candidate ids of one syntax. A closing quote may be truncated.
_CSV_CELL = re.compile(rb'"((?:[^"]|"")*)')
_TOKEN_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rb'(?="((?:[^"\\]|\\.)*))',  # match at each quote: a stray quote inverts the pairing
        rb"(?='([^']*))",
        rb"[^,\r\n]+",
        rb"[^;\r\n]+",
        rb"[^\t\r\n]+",
        rb"[^|\r\n]+",
        rb"\S+",
        rb"""[^\s,;|"'{}\[\]]+""",
        rb"""[^\s,;|"'{}\[\]:=]+""",
        rb"[A-Za-z0-9]+",
    )
]
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class StoredReject(msgspec.Struct, array_like=True, frozen=True, gc=False):
    source: str
    offset: int
    reason: str
    raw: bytes  # the first MAX_RAW_BYTES of the record

    @property
    def text(self) -> bytes:
        """The text that may contain a vertex id: the quoted part of `reason`, and `raw`."""
        text = b"%b\n%b\n" % ("".join(_QUOTED.findall(self.reason)).encode(), self.raw)
        return text + unescape_json(text) if b"\\" in text else text

    @property
    def byte_count(self) -> int:
        return len(self.reason.encode()) + len(self.raw)


class RejectBuffer:
    """The rejects by sequence number, oldest first, and their uncommitted changes."""

    def __init__(self, stored_rejects: dict[int, StoredReject], id_prefixes: Iterable[str]) -> None:
        self._by_sequence_number = OrderedDict(stored_rejects)
        self._prefixes = {"", *id_prefixes}
        self._next_sequence_number = max(stored_rejects, default=-1) + 1
        self._total_bytes = sum(reject.byte_count for reject in stored_rejects.values())
        self._changes: dict[int, StoredReject | None] = {}
        self._texts: tuple[list[int], Any] | None = None  # cached sequence numbers and texts

    def add_rejects(self, source: str, rejects: list[Reject]) -> None:
        for reject in rejects[-MAX_REJECTS:]:
            entry = _truncate_reject(source, reject)
            self._by_sequence_number[self._next_sequence_number] = self._changes[
                self._next_sequence_number
            ] = entry
            self._next_sequence_number += 1
            self._total_bytes += entry.byte_count
            self._texts = None
            while len(self._by_sequence_number) > MAX_REJECTS or self._total_bytes > MAX_BYTES:
                self._delete_reject(next(iter(self._by_sequence_number)))

    def redact_erased_ids(self, rejects: list[Reject], erased_ids: Container[str]) -> list[Reject]:
        """Remove the content of each reject that contains one of `erased_ids`. A reject has no
        reliable time, so this does not depend on its order relative to the erase."""

        @cache
        def is_erased(raw_id: str) -> bool:
            return any(prefix + raw_id in erased_ids for prefix in self._prefixes)

        return [
            Reject(reject.offset, REDACTED_REASON, b"")
            if any(map(is_erased, extract_candidate_ids(_truncate_reject("", reject).text)))
            else reject
            for reject in rejects
        ]

    def delete_matching_rejects(self, vertex_ids: Iterable[str]) -> None:
        """Delete each reject that contains one of the ids in `vertex_ids`."""
        if not self._by_sequence_number:
            return
        import pyarrow as pa
        import pyarrow.compute as pc

        if not self._texts:
            texts = pa.array([entry.text for entry in self._by_sequence_number.values()])
            self._texts = list(self._by_sequence_number), texts
        sequence_numbers, texts = self._texts
        matches: set[int] = set()
        id_variants = {
            variant for vertex_id in vertex_ids for variant in self._get_id_variants(vertex_id)
        }
        for pattern in _build_patterns(id_variants):
            matches.update(
                compress(sequence_numbers, pc.match_substring_regex(texts, pattern).to_pylist())
            )
        for sequence_number in matches & self._by_sequence_number.keys():
            self._delete_reject(sequence_number)

    def take_changes(self) -> dict[int, StoredReject | None]:
        """Return the changes since the last call. None means that the reject is to be deleted."""
        changes, self._changes = self._changes, {}
        return changes

    def _delete_reject(self, sequence_number: int) -> None:
        self._total_bytes -= self._by_sequence_number.pop(sequence_number).byte_count
        if (
            self._changes.pop(sequence_number, None) is None
        ):  # the reject is already committed, so record its deletion
            self._changes[sequence_number] = None

    def _get_id_variants(self, vertex_id: str) -> set[bytes]:
        """Return the forms in which a producer may have serialized a vertex id."""
        raw_ids = {vertex_id.removeprefix(prefix) for prefix in self._prefixes} - {""}
        return {form.encode() for raw_id in raw_ids for form in (raw_id, raw_id.replace('"', '""'))}


def _truncate_reject(source: str, reject: Reject) -> StoredReject:
    reason = reject.reason[:MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()
    return StoredReject(source, int(reject.offset), reason, bytes(reject.raw[:MAX_RAW_BYTES]))


def _build_patterns(id_variants: set[bytes]) -> Iterator[str]:
    """Yield patterns for Arrow's RE2, which unlike `re` matches many ids in one pass.

    A short id matches only as a whole word, or erasing 7 would drop every reject containing a 7.
    """
    groups: dict[tuple[bool, int], list[str]] = {}
    byte_count = 0
    for variant in sorted(id_variants):
        byte_count += len(variant)
        group = groups.setdefault((len(variant) < _LONG_ID_BYTES, byte_count // _PATTERN_BYTES), [])
        group.append("\\x" + variant.hex(" ").replace(" ", "\\x"))
    for (is_short, _), group in groups.items():
        alternation = "|".join(group)
        yield f"(?:^|[^A-Za-z0-9])(?:{alternation})[^A-Za-z0-9]" if is_short else alternation


def unescape_json(text: bytes) -> bytes:
    """Decode the JSON string escapes in `text`, and leave all other bytes unchanged."""
    return _JSON_ESCAPES.sub(
        lambda match: json.loads(b'"%b"' % match[0]).encode(errors="surrogatepass"), text
    )


def extract_candidate_ids(raw: bytes) -> set[str]:
    """Return the substrings of a rejected record, which may not parse, that could be an id."""
    tokens = {token for pattern in _TOKEN_PATTERNS for token in pattern.findall(raw)}
    tokens |= {unescape_json(token) for token in tokens if b"\\" in token}
    tokens |= {cell.replace(b'""', b'"') for cell in _CSV_CELL.findall(raw)}
    tokens |= {token.strip() for token in tokens}
    if _CONTROL_BYTE.search(raw):
        tokens.update(_extract_length_prefixed(raw))
    return {token.decode(errors="replace") for token in tokens if token}


def _extract_length_prefixed(raw: bytes) -> Iterator[bytes]:
    """Treat each byte as the length of a string: plain in Protobuf, zigzag-encoded in Avro."""
    for start, length in enumerate(raw, 1):
        yield raw[start : start + length]
        yield raw[start : start + length // 2]
