"""A schema registry on loopback, which Confluent's own serializers can register schemas with."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.serialization import MessageField, SerializationContext

from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.settings import InputSettings

NO_SUCH_PATH = 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class FakeRegistry(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.requests, self.fault = [], [], None
        self.has_guids = self.has_descriptors = True

    def add_schema(self, subject, schema, schema_type="AVRO", references=(), **stored):
        """Register a schema and return the frame of its id. Ids are numbered per context."""
        stored = {
            "subject": subject,
            "schema": schema if isinstance(schema, str) else json.dumps(schema),
            "references": list(references),
            "id": 1
            + sum(get_context(entry["subject"]) == get_context(subject) for entry in self.schemas),
            "version": 1 + sum(entry["subject"] == subject for entry in self.schemas),
            "guid": str(UUID(int=len(self.schemas) + 1)),
        } | stored
        self.schemas.append(stored | ({} if schema_type == "AVRO" else {"schemaType": schema_type}))
        return stored["id"].to_bytes(5)

    def get_response(self, path, query):
        match list(map(unquote, path.split("/")[1:])):
            case ["schemas", "ids", number] if int(number) < 2**31:
                subject = query.get("subject", "")
                matches = [entry for entry in self.schemas if entry["id"] == int(number)]
                matches = [
                    entry for entry in matches if entry["subject"].endswith(subject)
                ] or matches
                code = 40403
            case ["schemas", "guids", guid] if self.has_guids:
                matches, code = [entry for entry in self.schemas if entry["guid"] == guid], 40403
            case ["subjects", subject, "versions", version]:
                matches = [entry for entry in self.schemas if entry["subject"] == subject]
                matches = [entry for entry in matches if entry["version"] == int(version)]
                matches = [
                    entry for entry in matches if not entry.get("deleted") or "deleted" in query
                ]
                code = 40402
            case _:
                return NO_SUCH_PATH
        if not matches:
            return 404, {"error_code": code}
        serialized = query.get("format") == "serialized"
        if matches[0].get("schemaType") != "PROTOBUF":
            return (500, {"error_code": 500}) if serialized else (200, matches[0])
        as_text = {} if serialized and self.has_descriptors else {"schema": "message A {}"}
        return 200, matches[0] | as_text

    def register_schema(self, path, body):
        subject = unquote(path.split("/")[2])
        for stored in self.schemas:
            if (stored["subject"], stored["schema"]) == (subject, body["schema"]):
                return 200, stored
        kind = body.get("schemaType", "AVRO")
        self.add_schema(subject, body["schema"], kind, body.get("references") or ())
        return 200, self.schemas[-1]


def get_context(subject):
    return subject.split(":")[1] if subject.startswith(":.") else ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.last_headers = self.headers
        self.server.requests.append((url.path, self.headers["Authorization"]))
        self.send_json(
            *self.server.fault or self.server.get_response(url.path, dict(parse_qsl(url.query)))
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_json(*self.server.register_schema(urlsplit(self.path).path, body))

    def send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_registry(tls=None):
    with FakeRegistry() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def create_reader(registry=None, access=(), **mapping):
    """Return a function that decodes values or (value, headers) pairs of the topic `edges`."""
    access = {"url": registry.url, **dict(access)} if registry else {}
    decoder = Decoder(InputSettings(**mapping, registry=access), topic="edges")

    def decode_records(*records):
        pairs = [record if isinstance(record, tuple) else (record, {}) for record in records]
        return decoder.decode_records(
            [value for value, _ in pairs],
            range(len(pairs)),
            [1000] * len(pairs),
            lambda name: [headers.get(name) for _, headers in pairs],
        )

    return decode_records


def create_writer(registry, make_serializer, in_header=False):
    """Return a function that serializes a datum with `make_serializer(client, conf)`."""
    conf = {"subject.name.strategy.type": "TOPIC"}
    if in_header:
        conf["schema.id.serializer"] = header_schema_id_serializer
    serializer = make_serializer(SchemaRegistryClient({"url": registry.url}), conf)

    def serialize_datum(datum):
        headers = {}
        value = serializer(datum, SerializationContext("edges", MessageField.VALUE, headers))
        assert bool(headers) == in_header
        return value, headers

    return serialize_datum


def get_pairs(events):
    return list(zip(events.src, events.dst, strict=True))
