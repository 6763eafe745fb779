"""Edges per second for each file format and record format, from bytes to validated events.

    python -m benchmarks.reading [--edges N]

Rates use CPU time. Each case also runs at 10% of the size, to show how it scales.
"""

import argparse
import base64
import gzip
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message_factory import GetMessages

from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.formats.connect_types import DECIMAL
from ripplewalk.stream.decode.registry.client import RegistryClient, Schema
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import read_edges

POLL_SIZE = 2000
EDGES_PER_RECORD = 1000

FIELDS = {"src": "string", "dst": "string", "weight": "double", "time": "long"}
AVRO_EDGE = {
    "type": "record",
    "name": "Edge",
    "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()],
}
FRAME = bytes(5)  # schema id 0

Edge = tuple[int, int, float, int]
Case = tuple[str, Callable[[], int]]


def generate_edges(count: int) -> list[Edge]:
    rng = np.random.default_rng(0)
    src, dst = rng.integers(0, count // 10, (2, count)).tolist()
    weights = (rng.integers(1, 100, count) / 4).tolist()
    return list(zip(src, dst, weights, range(1_700_000_000, 1_700_000_000 + count), strict=True))


def encode_json(edge: Edge) -> bytes:
    return b'{"src":"u%d","dst":"u%d","weight":%r,"time":%d}' % edge


def read_file(path: Path) -> int:
    return sum(len(batch.events) for batch in read_edges(path, InputSettings(), GraphSettings()))


def generate_file_cases(edges: list[Edge], directory: Path) -> Iterator[Case]:
    def format_lines(template: str, header: str = "") -> bytes:
        return (header + "".join(template.format(*edge) for edge in edges)).encode()

    def format_iso_times() -> bytes:
        rows = (f"{a},{b},{datetime.fromtimestamp(t, UTC).isoformat()}\n" for a, b, _, t in edges)
        return ("src,dst,time\n" + "".join(rows)).encode()

    def format_with_invalid_lines() -> bytes:
        rows = (f"{a}\t{b}\n" if t % 20_000 else "oops\n" for a, b, _, t in edges)
        return "".join(rows).encode()

    def format_adjacency_list() -> bytes:
        groups = (edges[start : start + 20] for start in range(0, len(edges), 20))
        rows = (" ".join([str(group[0][0]), *(str(edge[1]) for edge in group)]) for group in groups)
        return "\n".join(rows).encode()

    def format_matrix_market() -> bytes:
        size = f"{len(edges)} {len(edges)} {len(edges)}"
        rows = (f"{a + 1} {b + 1} {weight}\n" for a, b, weight, _ in edges)
        return f"%%MatrixMarket matrix coordinate real general\n{size}\n{''.join(rows)}".encode()

    def encode_parquet() -> bytes:
        sink = io.BytesIO()
        columns = map(list, zip(*edges, strict=True))
        pq.write_table(pa.table(list(columns), ["src", "dst", "weight", "time"]), sink)
        return sink.getvalue()

    files: dict[str, Callable[[], bytes]] = {
        "pairs.tsv": lambda: format_lines("{}\t{}\n"),
        "pairs.tsv.gz": lambda: gzip.compress(format_lines("{}\t{}\n"), 1),
        "weights-and-times.txt": lambda: format_lines("{} {}  {} {}\n"),
        "quoted.csv": lambda: format_lines(
            '"Doe, {}","Roe, {}",{}\r\n', "Source,Target,Weight\r\n"
        ),
        "padded.csv": lambda: format_lines("{} , {} ,   {}\n", "src , dst , weight\n"),
        "padded-quotes.csv": lambda: format_lines(
            '"Doe, {}", "Roe, {}" , {}\n', "src, dst, weight\n"
        ),
        "decimal-commas.csv": lambda: format_lines("{};{};{}\n", "src;dst;weight\n").replace(
            b".", b","
        ),
        "neo4j.csv": lambda: format_lines("{},{},KNOWS\n", ":START_ID,:END_ID,:TYPE\n"),
        "with-ops.csv": lambda: format_lines("{},{},add\n", "src,dst,op\n"),
        "out.konect": lambda: format_lines("{} {} {} {}\n", "% asym positive\n"),
        "matrix.mtx": format_matrix_market,
        "iso-times.csv": format_iso_times,
        "some-bad-lines.tsv": format_with_invalid_lines,
        "networkx.edgelist": lambda: format_lines("{} {} {{'weight': {}}}\n"),
        "neighbours.adjlist": format_adjacency_list,
        "objects.jsonl": lambda: b"\n".join(map(encode_json, edges)),
        "table.parquet": encode_parquet,
    }
    for name, build_content in files.items():
        (directory / name).write_bytes(build_content())
        yield name, partial(read_file, directory / name)


def decode_records(
    decoder: Decoder, values: list[bytes], poll_size: int, header: bytes | None = None
) -> int:
    def count_events(records: list[bytes]) -> int:
        record_count = len(records)
        decoded = decoder.decode_records(
            records,
            list(range(record_count)),
            [1] * record_count,
            lambda _: [header] * record_count,
        )
        return len(decoded.events)

    return sum(
        count_events(values[start : start + poll_size])
        for start in range(0, len(values), poll_size)
    )


def encode_avro(schema: Any, data: list[Any]) -> list[bytes]:
    schema, values = fastavro.parse_schema(schema), []
    for datum in data:
        body = io.BytesIO()
        fastavro.schemaless_writer(body, schema, datum)
        values.append(body.getvalue())
    return values


def build_registry_case(
    topic_format: str,
    schema: str,
    bodies: list[bytes],
    poll_size: int = POLL_SIZE,
    in_header: bool = False,
) -> Callable[[], int]:
    """Build a decoding case. The registry is mocked, because each schema is fetched only once."""
    frame = FRAME + b"\0" if topic_format == "protobuf" else FRAME
    values = bodies if in_header else [frame + body for body in bodies]
    settings: Any = {"format": topic_format, "registry": {"url": "http://127.0.0.1"}}
    decoder = Decoder(InputSettings(**settings))

    def decode_values() -> int:
        with patch.object(RegistryClient, "fetch_schema", return_value=Schema(schema, {})):
            return decode_records(decoder, values, poll_size, frame if in_header else None)

    return decode_values


def generate_schema_cases(edges: list[Edge], directory: Path) -> Iterator[Case]:
    objects = list(map(encode_json, edges))
    records = list(map(json.loads, objects))
    file = FileDescriptorProto(name="edge.proto", syntax="proto3")
    fields = file.message_type.add(name="Edge").field
    for number, (name, field_type) in enumerate(FIELDS.items(), 1):
        fields.add(
            name=name, number=number, type=f"TYPE_{field_type.replace('long', 'int64').upper()}"
        )
    message = GetMessages([file])["Edge"]
    messages = [message(**record).SerializeToString() for record in records]
    for name, topic_format, schema, bodies in (
        ("Avro", "avro", json.dumps(AVRO_EDGE), encode_avro(AVRO_EDGE, records)),
        ("JSON Schema", "json_schema", "{}", objects),
        ("Protobuf", "protobuf", base64.b64encode(file.SerializeToString()).decode(), messages),
    ):
        yield f"{name}, id in value", build_registry_case(topic_format, schema, bodies)
        yield (
            f"{name}, id in header",
            build_registry_case(topic_format, schema, bodies, in_header=True),
        )
    array = {"type": "array", "items": AVRO_EDGE}
    arrays = encode_avro(array, split_into_chunks(records))
    yield "Avro arrays", build_registry_case("avro", json.dumps(array), arrays, 20)
    path = directory / "edge.desc"
    path.write_bytes(FileDescriptorSet(file=[file]).SerializeToString())
    settings = InputSettings(format="protobuf", descriptor_file=str(path), message="Edge")
    yield (
        "Protobuf, descriptor file",
        partial(decode_records, Decoder(settings), messages, POLL_SIZE),
    )


def generate_debezium_cases(edges: list[Edge]) -> Iterator[Case]:
    def create_decoder(row: str) -> Decoder:
        return Decoder(InputSettings(src=f"{row}.src", dst=f"{row}.dst", time=f"{row}.time"))

    plain = [b'{"after":%s}' % encode_json(edge) for edge in edges]
    yield "Debezium JSON", partial(decode_records, create_decoder("after"), plain, POLL_SIZE)
    decimal = {"type": "bytes", "name": DECIMAL, "parameters": {"scale": "0"}}
    columns = [decimal | {"field": "src"}, decimal | {"field": "dst"}]
    row = {"field": "after", "type": "struct", "fields": columns}
    schema = json.dumps({"type": "struct", "fields": [row]}).encode()
    template = b'{"schema":%s,"payload":{"after":{"src":"%s","dst":"%s"}}}'
    typed = [
        template % (schema, *(base64.b64encode(end.to_bytes(4)) for end in edge[:2]))
        for edge in edges
    ]
    yield (
        "Debezium JSON, decimal ids",
        partial(decode_records, create_decoder("payload.after"), typed, POLL_SIZE),
    )


def split_into_chunks(items: list[Any]) -> list[list[Any]]:
    return [
        items[start : start + EDGES_PER_RECORD] for start in range(0, len(items), EDGES_PER_RECORD)
    ]


def generate_record_cases(edges: list[Edge]) -> Iterator[Case]:
    objects = list(map(encode_json, edges))
    chunks = split_into_chunks(objects)
    plain = Decoder(InputSettings())
    yield "JSON, one edge a record", partial(decode_records, plain, objects, POLL_SIZE)
    yield (
        "JSON arrays",
        partial(decode_records, plain, [b"[%s]" % b",".join(chunk) for chunk in chunks], 20),
    )
    yield "JSON Lines records", partial(decode_records, plain, list(map(b"\n".join, chunks)), 20)
    lines = [b"u%d u%d %r" % edge[:3] for edge in edges]
    text = Decoder(InputSettings(format="text"))
    yield "text, one edge a record", partial(decode_records, text, lines, POLL_SIZE)
    yield (
        "text, many lines a record",
        partial(decode_records, text, [*map(b"\n".join, split_into_chunks(lines))], 20),
    )
    nested = [b'{"user":{"id":%d},"card":%d,"device":"d%r","at":%d}' % edge for edge in edges]
    rules: Any = {"src": "user.id", "time": "at", "edges": [{"dst": "card"}, {"dst": "device"}]}
    yield (
        "JSON, two edges a record",
        partial(decode_records, Decoder(InputSettings(**rules)), nested, POLL_SIZE),
    )


def measure_rate(run: Callable[[], int]) -> float:
    start = time.process_time()
    return run() / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=1_000_000)
    large = parser.parse_args().edges
    rates: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for count in (large // 10, large):
            edges = generate_edges(count)
            for cases in (
                generate_file_cases(edges, Path(directory)),
                generate_record_cases(edges),
                generate_schema_cases(edges, Path(directory)),
                generate_debezium_cases(edges),
            ):
                for name, run in cases:
                    rates.setdefault(name, []).append(measure_rate(run))
    print(f"{'million edges a second':28}{large // 10:>12,}{large:>12,}")
    for name, (small_rate, large_rate) in rates.items():
        print(f"{name:28}{small_rate / 1e6:12.2f}{large_rate / 1e6:12.2f}")


if __name__ == "__main__":
    main()
