"""A proxy in front of the mock broker, with features that no test broker has.

It implements TLS and SASL, denies topics as ACLs do, resolves offsets by timestamp, hides
partitions to simulate adding them, and reports the records of an open transaction.
"""

import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import suppress

from kafka import errors
from kafka.protocol.consumer import (
    FetchRequest,
    FetchResponse,
    ListOffsetsRequest,
    ListOffsetsResponse,
    OffsetCommitRequest,
    OffsetCommitResponse,
    OffsetFetchResponse,
)
from kafka.protocol.metadata import MetadataResponse
from kafka.protocol.sasl import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
    SaslHandshakeRequest,
    SaslHandshakeResponse,
)

API_VERSIONS = 18
AUTHORIZATION_ERROR_CODE = errors.TopicAuthorizationFailedError.errno


def create_certificate(directory, name="broker"):
    """Return the paths of a new self-signed certificate for 127.0.0.1 and its key. The calling test
    must be marked `needs("openssl")`."""
    cert, key = directory / f"{name}.pem", directory / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    subject_arguments = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_arguments = ["-out", cert, "-keyout", key]
    subprocess.run(
        [*command.split(), *subject_arguments, *output_arguments], check=True, capture_output=True
    )
    return cert, key


class Gateway(socketserver.ThreadingTCPServer):
    """Makes `broker` advertise this proxy's port. Tests may change these attributes at any time:

    timestamps            By partition, each record's timestamp.
    unreadable            Topics with Describe but not Read: Fetch and OffsetCommit reject them.
    undescribable         Topics that OffsetFetch rejects (`deny_topic_access` is for Metadata).
    accepts               Returns whether a SASL message is valid. By default, PLAIN's `password`.
    session_ms            The session lifetime before reauthentication. 0 means unlimited.
    on_response           Called with each request's API key. It may block to delay the response.
    """

    daemon_threads = True

    def __init__(self, broker, tls=None, password=None, accepts=None):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = ("127.0.0.1", int(broker.brokers[0].rpartition(":")[2]))
        self.accepts = accepts or (
            password and (lambda message: message.endswith(f"\0{password}".encode()))
        )
        self.session_ms = 0
        self.unreadable, self.undescribable = set(), set()
        self.on_response = lambda key: None
        self.partitions = None
        self.timestamps = {}
        self.uncommitted = 0
        self.tls = tls and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            self.tls.load_cert_chain(*tls)
        broker.advertise_port(self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        gateway = self.server
        self.authenticated = not gateway.accepts
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), socket.create_connection(gateway.upstream) as self.upstream:
            client = self.request
            with gateway.tls.wrap_socket(client, True) if gateway.tls else client as client:
                while True:
                    write_message(client, self._handle_request(read_message(client)))

    def _handle_request(self, request):
        api_key, version = struct.unpack_from(">hh", request)
        correlation_id = request[4:8]
        if api_key == SaslHandshakeResponse.API_KEY:
            mechanism = SaslHandshakeRequest.decode(request, version, header=True).mechanism
            handshake = SaslHandshakeResponse(error_code=0, mechanisms=[mechanism])
            return correlation_id + handshake.encode(version)
        if api_key == SaslAuthenticateRequest.API_KEY:
            auth_bytes = SaslAuthenticateRequest.decode(request, version, header=True).auth_bytes
            self.authenticated = self.server.accepts(bytes(auth_bytes))
            code = 0 if self.authenticated else errors.SaslAuthenticationFailedError.errno
            reply = (
                b"{}" if bytes(auth_bytes).startswith(b"{") else b""
            )  # MSK IAM authentication returns a JSON response to a JSON request
            auth_response = SaslAuthenticateResponse(
                error_code=code, auth_bytes=reply, session_lifetime_ms=self.server.session_ms
            )
            return correlation_id + auth_response.encode(version)
        if not self.authenticated and api_key != API_VERSIONS:
            raise ConnectionRefusedError
        if api_key == FetchRequest.API_KEY and self.server.unreadable:
            response = self._fetch_readable_topics(request, version)
        elif api_key == OffsetCommitRequest.API_KEY and self.server.unreadable:
            response = self._commit_readable_topics(request, version)
        else:
            response = self._forward_request(request)
        self.server.on_response(api_key)
        if api_key == OffsetFetchResponse.API_KEY and self.server.undescribable:
            topics = OffsetFetchResponse.decode(response[4:], version).topics
            for topic in (topic for topic in topics if topic.name in self.server.undescribable):
                for partition in topic.partitions:
                    partition.error_code, partition.committed_offset = AUTHORIZATION_ERROR_CODE, -1
            return correlation_id + OffsetFetchResponse(topics=topics).encode(version)
        if api_key == MetadataResponse.API_KEY and self.server.partitions:
            metadata = MetadataResponse.decode(response[4:], version)
            for topic in metadata.topics:
                topic.partitions = topic.partitions[: self.server.partitions]
            fields = {name: getattr(metadata, name) for name in ("brokers", "cluster_id", "topics")}
            return correlation_id + MetadataResponse(**fields).encode(version)
        if api_key == ListOffsetsRequest.API_KEY and self.server.timestamps:
            offsets_request = ListOffsetsRequest.decode(request, version, header=True)
            offsets = ListOffsetsResponse.decode(response[4:], version)
            self._resolve_timestamps(
                offsets_request.topics[0].partitions, offsets.topics[0].partitions
            )
            return correlation_id + ListOffsetsResponse(topics=offsets.topics).encode(version)
        if api_key == FetchResponse.API_KEY and self.server.uncommitted:
            topics = FetchResponse.decode(response[4:], version).responses
            for partition in (partition for topic in topics for partition in topic.partitions):
                partition.high_watermark += self.server.uncommitted
            return correlation_id + FetchResponse(responses=topics).encode(version)
        return response

    def _forward_request(self, request):
        write_message(self.upstream, request)
        return read_message(self.upstream)

    def _forward_readable_topics(self, request, name_attribute):
        """Forward `request` without its unreadable topics. Return those topics, and the response
        body or None."""
        unreadable = set(self.server.unreadable)
        denied_topics = [
            topic for topic in request.topics if getattr(topic, name_attribute) in unreadable
        ]
        request.topics = [
            topic for topic in request.topics if getattr(topic, name_attribute) not in unreadable
        ]
        if denied_topics and not request.topics:
            return denied_topics, None
        return denied_topics, self._forward_request(bytes(request.encode(header=True)))[4:]

    def _fetch_readable_topics(self, request, version):
        decoded_request = FetchRequest.decode(request, version, header=True)
        denied_topics, body = self._forward_readable_topics(decoded_request, "topic")
        topics = FetchResponse.decode(body, version).responses if body else []
        Topic = FetchResponse.FetchableTopicResponse
        failure = {"error_code": AUTHORIZATION_ERROR_CODE, "high_watermark": -1, "records": b""}
        for topic in denied_topics:
            partitions = [
                Topic.PartitionData(partition_index=partition.partition, **failure)
                for partition in topic.partitions
            ]
            topics.append(Topic(topic=topic.topic, partitions=partitions))
        return request[4:8] + FetchResponse(responses=topics).encode(version)

    def _commit_readable_topics(self, request, version):
        decoded_request = OffsetCommitRequest.decode(request, version, header=True)
        denied_topics, body = self._forward_readable_topics(decoded_request, "name")
        topics = OffsetCommitResponse.decode(body, version).topics if body else []
        Topic = OffsetCommitResponse.OffsetCommitResponseTopic
        for topic in denied_topics:
            partitions = [
                (partition.partition_index, AUTHORIZATION_ERROR_CODE)
                for partition in topic.partitions
            ]
            topics.append(Topic(name=topic.name, partitions=partitions))
        return request[4:8] + OffsetCommitResponse(topics=topics).encode(version)

    def _resolve_timestamps(self, queries, results):
        for query, result in zip(queries, results, strict=True):
            times = self.server.timestamps.get(query.partition_index, {})
            later_offsets = [offset for offset, time in times.items() if time >= query.timestamp]
            if query.timestamp >= 0 and later_offsets:
                result.offset, result.timestamp = later_offsets[0], times[later_offsets[0]]


def read_message(connection):
    return _read_exact_bytes(connection, int.from_bytes(_read_exact_bytes(connection, 4)))


def _read_exact_bytes(connection, size):
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += chunk
    return data


def write_message(connection, message):
    connection.sendall(len(message).to_bytes(4) + message)
