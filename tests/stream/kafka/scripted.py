"""A loopback broker with test-controlled cluster metadata, for faults that test brokers lack.

It matches Apache Kafka in leader epoch checks and topic creation errors. It has one topic with one
partition, and no consumer groups.
"""

import json
import socketserver
import struct
import threading
import uuid
from contextlib import suppress

from kafka import errors
from kafka.protocol.admin import CreateTopicsRequest, CreateTopicsResponse
from kafka.protocol.consumer import (
    FetchRequest,
    FetchResponse,
    ListOffsetsRequest,
    ListOffsetsResponse,
)
from kafka.protocol.metadata import (
    ApiVersionsRequest,
    ApiVersionsResponse,
    MetadataRequest,
    MetadataResponse,
)
from kafka.record.legacy_records import LegacyRecordBatchBuilder
from kafka.record.memory_records import MemoryRecordsBuilder

from ripplewalk.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.gateway import read_message, write_message

TOPIC = "edges"
TIMESTAMP_MS = 1_700_000_000_000  # the timestamp of every record
MAX_API_VERSIONS = {
    ApiVersionsRequest: 4,
    MetadataRequest: 12,
    ListOffsetsRequest: 7,
    FetchRequest: 12,
    CreateTopicsRequest: 7,
}


class ScriptedBroker(socketserver.ThreadingTCPServer):
    """Tests set its view of the cluster: `peers`, `leader`, `epoch`, `topic_id` and `log`."""

    daemon_threads = True

    def __init__(self, node):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.node, self.peers = node, [self]
        self.leader, self.epoch, self.topic_id = node, 0, uuid.UUID(int=7)
        self.log = []  # the partition's record values, as JSON
        self.legacy_offsets = set()  # offsets of the records served in message format v1
        self.topic_error = errors.NoError
        self.create_error = (errors.NoError, None)
        self.is_down = False
        self.is_hung = False  # if True, the broker accepts connections but never responds (SIGSTOP)
        self.throttle_ms = 0  # the throttle time in every fetch response
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def make_settings(self, **overrides):
        return KafkaSettings(brokers=[f"127.0.0.1:{self.server_address[1]}"], **overrides)

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def build_response(self, request):
        match request:
            case ApiVersionsRequest():
                keys = [
                    (request_class.API_KEY, 0, max_version)
                    for request_class, max_version in MAX_API_VERSIONS.items()
                ]
                return ApiVersionsResponse(error_code=0, api_keys=keys)
            case MetadataRequest():
                return self._handle_metadata(request)
            case ListOffsetsRequest():
                return self._handle_list_offsets(request.topics[0].partitions[0])
            case FetchRequest():
                return self._handle_fetch(request.topics[0].partitions[0])
        error, message = self.create_error
        result = CreateTopicsResponse.CreatableTopicResult(
            name=TOPIC, error_code=error.errno, error_message=message
        )
        return CreateTopicsResponse(topics=[result])

    def _handle_metadata(self, request):
        Topic = MetadataResponse.MetadataResponseTopic
        partition = Topic.MetadataResponsePartition(
            partition_index=0, leader_id=self.leader, leader_epoch=self.epoch
        )
        code = self.topic_error.errno
        topic = Topic(
            error_code=code, name=TOPIC, topic_id=self.topic_id, partitions=[partition] * (not code)
        )
        return MetadataResponse(
            brokers=[(peer.node, *peer.server_address, None) for peer in self.peers],
            cluster_id="scripted",
            controller_id=self.node,
            topics=[topic] if request.topics else [],
        )

    def _get_leader_error_code(self, partition_request):
        if partition_request.current_leader_epoch > self.epoch:
            return errors.UnknownLeaderEpochError.errno
        if 0 <= partition_request.current_leader_epoch < self.epoch:
            return errors.FencedLeaderEpochError.errno
        return 0 if self.leader == self.node else errors.NotLeaderForPartitionError.errno

    def _handle_list_offsets(self, partition_request):
        Topic = ListOffsetsResponse.ListOffsetsTopicResponse
        partition = Topic.ListOffsetsPartitionResponse(
            partition_index=0,
            error_code=self._get_leader_error_code(partition_request),
            offset=len(self.log) if partition_request.timestamp == -1 else 0,
        )
        return ListOffsetsResponse(topics=[Topic(name=TOPIC, partitions=[partition])])

    def _handle_fetch(self, partition_request):
        start, end = partition_request.fetch_offset, len(self.log)
        code = (
            self._get_leader_error_code(partition_request)
            or (start > end) * errors.OffsetOutOfRangeError.errno
        )
        records = b""
        if not code and start in self.legacy_offsets:
            builder = LegacyRecordBatchBuilder(1, 0, 1 << 20)
            builder.append(start, TIMESTAMP_MS, None, json.dumps(self.log[start]).encode())
            records = bytes(builder.build())
        elif not code and start < end:
            builder = MemoryRecordsBuilder(2, 0, 1 << 20)
            stop = min((offset for offset in self.legacy_offsets if offset > start), default=end)
            for value in self.log[start:stop]:
                builder.append(TIMESTAMP_MS, None, json.dumps(value).encode())
            builder.close()
            # The checksum covers neither the base offset nor the leader epoch.
            batch = bytes(builder.buffer())
            records = start.to_bytes(8) + batch[8:12] + struct.pack(">i", -1) + batch[16:]
        elif not code:
            self.closed.wait(0.05)  # simulate the long poll of an empty fetch
        Topic = FetchResponse.FetchableTopicResponse
        partition = Topic.PartitionData(
            partition_index=0, error_code=code, high_watermark=end, records=records
        )
        topics = [Topic(topic=TOPIC, partitions=[partition])]
        return FetchResponse(responses=topics, throttle_time_ms=self.throttle_ms)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        request_classes = {
            request_class.API_KEY: request_class for request_class in MAX_API_VERSIONS
        }
        with suppress(OSError):
            while (message := read_message(self.request)) and not self.server.is_down:
                while self.server.is_hung and not self.server.closed.wait(0.05):
                    pass
                api_key, version, correlation_id = struct.unpack_from(">hhi", message)
                response = self.server.build_response(
                    request_classes[api_key].decode(message, version, header=True)
                )
                response.API_VERSION = version
                response.with_header(correlation_id)
                write_message(self.request, bytes(response.encode(header=True)))
