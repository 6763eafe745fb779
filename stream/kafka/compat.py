"""Contains every use of kafka-python's private API. Review this file when upgrading the library.

Each function exposes a private feature of version 3.0, or works around one of its bugs.
"""

import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kafka import OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.codec import snappy_decode as snappy_decode
from kafka.consumer.fetcher import Fetcher
from kafka.future import Future
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.partitioner.default import murmur2 as murmur2
from kafka.protocol.admin import DescribeConfigsRequest
from kafka.protocol.metadata import FindCoordinatorRequest, MetadataRequest
from kafka.protocol.producer import ProduceRequest
from kafka.record.default_records import DefaultRecord
from kafka.record.default_records import DefaultRecordBatch as DefaultRecordBatch
from kafka.record.util import decode_varint as decode_varint

_PARTITION_COMMIT_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.UnknownTopicOrPartitionError,
)
# DescribeConfigs is sent only for topics, which any broker can describe.
_HEDGED_REQUESTS = (MetadataRequest, FindCoordinatorRequest, DescribeConfigsRequest)
_HEDGE_SECONDS = 1.0
_UNRESPONSIVE_SECONDS = 5.0
_CHECK_INTERVAL_SECONDS = 1.0


class ConnectionFailure(NamedTuple):
    address: str
    error: Exception
    failed_at: float


class Throttle(NamedTuple):
    """A delay that a broker imposed because the client exceeded a quota."""

    address: str
    seconds: float
    ends_at: float


class ConnectionManager(KafkaConnectionManager):
    """A connection manager that records why connections fail, which kafka-python only logs, and
    that keeps one hung broker from blocking requests that the others can serve.

    `on_metadata` is called on the network thread after each metadata response.
    """

    def __init__(self, on_metadata: Callable[[], None], **config: Any) -> None:
        net = NetworkSelector(**config)
        super().__init__(net, **config)
        self.client = KafkaNetClient(net, self)  # the return value of the `kafka_client` factory
        self.failures: dict[
            int | str, ConnectionFailure
        ] = {}  # the latest failure of each broker, cleared by that broker's next response
        self.throttles: dict[int | str, Throttle] = {}  # the latest throttle, by broker
        self.connected_at = 0.0
        self.optional_topics: Collection[str] = ()
        self.topic_errors: dict[str, Any] = {}  # error classes in the last metadata response
        self._connection_info: dict[
            int | str, tuple[str, float]
        ] = {}  # the address and open time of each broker's connection
        self._reached_addresses: set[str] = set()
        self._produce_futures: set[Any] = set()  # futures of in-flight Produce requests
        self._fetch_wait_seconds = config.get("fetch_max_wait_ms", 0) / 1000
        cluster, update = self.cluster, self.cluster.update_metadata
        # kafka-python 3.0 accepts this option, but does not forward it to the cluster metadata.
        cluster.config["allow_auto_create_topics"] = config.get("allow_auto_create_topics")

        def update_metadata(metadata: Any) -> None:
            _keep_newer_leaders(cluster, metadata)
            topic_errors = {
                topic.name: errors.for_code(topic.error_code) for topic in metadata.topics
            }
            _remove_missing_topics(metadata, self.optional_topics)
            try:
                update(metadata)
            finally:  # the consumer's metadata listener raises for an unauthorized topic
                self.topic_errors = topic_errors
                on_metadata()

        cluster.update_metadata = update_metadata
        net.call_later(_CHECK_INTERVAL_SECONDS, self._check_connections)

    def get_connection(self, node_id: int | str, *args: Any, **kwargs: Any) -> Any:
        is_new = node_id not in self._conns
        if self.cluster.is_bootstrap(node_id):  # `_do_bootstrap` has its own retry loop
            kwargs |= {"refresh_metadata_on_err": False, "reset_backoff_on_connect": False}
        connection = super().get_connection(node_id, *args, **kwargs)
        if is_new:
            self._observe_connection(node_id, connection)
        return connection

    def least_loaded_node(self, excluded: Collection[int | str] = ()) -> int | str | None:
        """Return the least loaded broker. This override counts requests queued for a pending
        connection, ranks unresponsive brokers last, and on a tie prefers an address that has
        responded."""

        def get_rank(broker: Any) -> tuple[bool, int, bool, bool]:
            is_untried = _format_address(broker) not in self._reached_addresses
            if not (connection := self._conns.get(broker.node_id)):
                return False, 0, True, is_untried
            request_count = len(connection.in_flight_requests) + len(connection._request_buffer)
            is_slow = self._is_unresponsive(connection, _HEDGE_SECONDS)
            return is_slow, request_count, not connection.connected, is_untried

        return self._select_node(self.cluster.brokers(), excluded, get_rank)

    def send(
        self, request: Any, node_id: int | str | None = None, request_timeout_ms: int | None = None
    ) -> Any:
        """Hedge a request that any broker can serve: every _HEDGE_SECONDS without a response,
        send it to one more broker. The first response wins. Only `node_id`'s error fails it."""
        send_once = partial(super().send, request, request_timeout_ms=request_timeout_ms)
        if not isinstance(request, _HEDGED_REQUESTS):
            return send_once(node_id)
        if node_id is None and (node_id := self.least_loaded_node()) is None:
            return Future().failure(errors.NodeNotReadyError("no broker accepts a request"))
        result, attempts = Future(), {node_id: send_once(node_id)}

        def set_response(response: Any) -> None:
            if not result.is_done:
                result.success(response)

        def set_error(error: Exception) -> None:
            if not result.is_done:
                result.failure(error)

        def send_hedge() -> None:
            if result.is_done or self.closed:
                return
            self._net.call_later(_HEDGE_SECONDS, send_hedge)
            pending = [node for node, attempt in attempts.items() if not attempt.is_done]
            if self.cluster.brokers():
                other = self.least_loaded_node(pending)
            else:
                other = self._select_bootstrap_node(pending)
            if other is not None:
                attempts[other] = send_once(other).add_callback(set_response)

        attempts[node_id].add_callback(set_response).add_errback(set_error)
        self._net.call_later(_HEDGE_SECONDS, send_hedge)
        return result

    async def _do_bootstrap(self, deadline: float | None) -> bool:
        """kafka-python waits for one random address to connect, up to the whole timeout. This
        sends the metadata request at once, so that `send` hedges it over the other addresses."""
        try:
            while not self.closed and (deadline is None or time.monotonic() < deadline):
                if (node_id := self._select_bootstrap_node()) is not None:
                    refresh = self.call_soon(self.cluster.refresh_metadata, node_id)
                    try:
                        await self.wait_for(refresh, _get_remaining_ms(deadline))
                    except errors.IncompatibleBrokerVersion:
                        raise
                    except Exception:  # the connection error is recorded in `failures`
                        pass
                    if self.cluster.brokers():
                        self.cluster.start_refresh_loop()
                        return True
                    self.update_backoff(node_id)
                await self._bootstrap_wakeup(self.config["reconnect_backoff_ms"] / 1000)
            raise errors.KafkaTimeoutError("no response within bootstrap_timeout_ms")
        finally:
            for broker in self.cluster.bootstrap_brokers():
                if connection := self._conns.get(broker.node_id):
                    connection.close(errors.Cancelled())

    async def _build_transport(self, node: Any, timeout_at: float | None = None) -> Any:
        """Apply `timeout_at` to the TLS handshake too, for which kafka-python has no timeout."""
        build, result = super()._build_transport, Future()

        async def build_transport() -> None:
            try:
                result.success(await build(node, timeout_at))
            except Exception as error:
                result.failure(error)

        task = self._net.call_soon(build_transport)
        try:
            transport = await self.wait_for(result, _get_remaining_ms(timeout_at))
        finally:
            self._net.cancel(task)
        _deliver_data_before_error(transport)
        return transport

    def _select_bootstrap_node(self, excluded: Collection[int | str] = ()) -> int | str | None:
        brokers = self.cluster.bootstrap_brokers()
        return self._select_node(brokers, excluded, lambda broker: broker.node_id in self.failures)

    def _select_node(
        self, brokers: list[Any], excluded: Collection[int | str], get_rank: Callable[[Any], Any]
    ) -> int | str | None:
        """Return a random lowest-ranked broker among those that can accept a request now."""
        paused = [
            node_id for node_id, connection in self._conns.copy().items() if connection.paused
        ]
        available = [
            broker
            for broker in brokers
            if broker.node_id not in (*excluded, *paused)
            and not self.connection_delay(broker.node_id)
        ]
        random.shuffle(available)
        return min(available, key=get_rank).node_id if available else None

    def _observe_connection(self, node_id: int | str, connection: Any) -> None:
        address = _format_address(self.cluster.broker_metadata(node_id))
        self._connection_info[node_id] = address, time.monotonic()
        apply_throttle, send_request = connection._maybe_throttle, connection.send_request

        def send_tracked_request(request: Any, *args: Any, **kwargs: Any) -> Any:
            future = send_request(request, *args, **kwargs)
            if isinstance(request, ProduceRequest):
                self._produce_futures.add(future)
                future.add_both(lambda _: self._produce_futures.discard(future))
            return future

        def record_failure(error: Exception) -> None:
            if not isinstance(error, errors.Cancelled):
                self.failures[node_id] = ConnectionFailure(address, error, time.monotonic())

        def record_success(_: object) -> None:
            self.failures.pop(node_id, None)
            self._reached_addresses.add(address)
            self.connected_at = time.monotonic()

        def record_response(response: Any) -> None:
            if connection.connected:
                self.failures.pop(node_id, None)
            if seconds := (getattr(response, "throttle_time_ms", 0) or 0) / 1000:
                self.throttles[node_id] = Throttle(address, seconds, time.monotonic() + seconds)
            apply_throttle(response)

        connection.init_future.add_errback(record_failure).add_callback(record_success)
        connection._maybe_throttle = record_response  # kafka-python calls it for each response
        connection.send_request = send_tracked_request

    def _is_awaiting_produce(self, connection: Any) -> bool:
        """Whether the oldest in-flight request is a Produce. With acks=all, a healthy leader
        delays that response, and all later ones, until every in-sync replica has the records."""
        requests = connection.in_flight_requests.copy()
        return bool(requests) and requests[0][1] in self._produce_futures

    def _is_unresponsive(self, connection: Any, timeout_seconds: float) -> bool:
        """Whether an expected response is `timeout_seconds` overdue, excluding the maximum fetch
        wait and any throttle delay."""
        _, since = self._connection_info.get(connection.node_id, ("", time.monotonic()))
        transport, requests = connection.transport, connection.in_flight_requests.copy()
        if not connection.initializing:
            if not requests:
                return False
            _, _, since, *_ = requests[0]
        if transport:
            since = max(since, transport.last_read)
        if throttle := self.throttles.get(connection.node_id):
            since = max(since, throttle.ends_at)
        return time.monotonic() > since + self._fetch_wait_seconds + timeout_seconds

    def _check_connections(self) -> None:
        """While a broker is unresponsive, poll the metadata for new leaders. Once the metadata
        omits the broker, close its connections, so that their requests are retried elsewhere."""
        if self.closed:
            return
        self._net.call_later(_CHECK_INTERVAL_SECONDS, self._check_connections)
        addresses = {_format_address(broker) for broker in self.cluster.brokers()}
        for node_id, connection in self._conns.copy().items():
            if not self._is_unresponsive(connection, _UNRESPONSIVE_SECONDS):
                continue
            address, _ = self._connection_info[node_id]
            error = errors.RequestTimedOutError(f"no response in {_UNRESPONSIVE_SECONDS:g} s")
            # A group coordinator legitimately delays JoinGroup responses during a rebalance.
            is_coordinator = str(node_id).startswith("coordinator")
            if not is_coordinator and not self._is_awaiting_produce(connection):
                self.failures.setdefault(
                    node_id, ConnectionFailure(address, error, time.monotonic())
                )
            if addresses:
                self.cluster.request_update()
                if address not in addresses:
                    connection.close(error)


def _format_address(broker: Any) -> str:
    return f"{broker.host}:{broker.port}"


def _get_remaining_ms(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic()) * 1000


def _deliver_data_before_error(transport: Any) -> None:
    """kafka-python drops data that it reads together with EOF, such as the reason for a failed
    authentication. Return the data first; the next read detects EOF again."""
    receive = transport._sock_recv

    def receive_data() -> tuple[bytes, Exception | None]:
        data, error = receive()
        return data, None if data else error

    transport._sock_recv = receive_data


def _keep_newer_leaders(cluster: Any, metadata: Any) -> None:
    """Replace each partition in `metadata` with the cached entry if that has a newer leader epoch.

    A broker that is partitioned from the controller keeps reporting stale leaders.
    Epochs restart when a topic is recreated, so they are compared only under the same topic id.
    """
    for topic in metadata.topics:
        if topic.topic_id and topic.topic_id == cluster.topic_id(topic.name):
            cached = cluster._partitions.get(topic.name, {})
            topic.partitions = [
                max(new, cached.get(new.partition_index, new), key=lambda entry: entry.leader_epoch)
                for new in topic.partitions
            ]


def _remove_missing_topics(metadata: Any, optional_topics: Collection[str]) -> None:
    """Remove nonexistent `optional_topics` from `metadata`. While a response lists a missing
    topic, kafka-python requests metadata ten times a second."""
    unknown_topic_code = errors.UnknownTopicOrPartitionError.errno
    metadata.topics = [
        topic
        for topic in metadata.topics
        if topic.name not in optional_topics or topic.error_code != unknown_topic_code
    ]


def fetch_leader_by_broker(
    consumer: Any, partition: TopicPartition, timeout_ms: int
) -> dict[int, int | None]:
    """Return the leader of `partition` according to each broker, or None if one reports none.

    Each response updates the consumer's metadata, so it then fetches from the newest leader.
    """
    manager = consumer._manager

    async def fetch_leader(node_id: int) -> int | None:
        try:
            # `manager.send` would accept another broker's response.
            future = manager.get_connection(node_id).send_request(
                manager.cluster.metadata_request()
            )
            metadata = await manager.wait_for(future, timeout_ms)
        except errors.KafkaError:
            return None
        leaders = {
            (topic.name, entry.partition_index): entry.leader_id
            for topic in metadata.topics
            for entry in topic.partitions
        }
        with suppress(errors.TopicAuthorizationFailedError):  # may concern an unrelated topic
            manager.cluster.update_metadata(metadata)
        return leaders.get(partition)

    return {
        broker.node_id: manager.run(fetch_leader, broker.node_id)
        for broker in manager.cluster.brokers()
    }


def fetch_topic_config(admin: Any, topic: str, timeout_ms: int) -> dict[str, str]:
    """Return the configuration of `topic`. Unlike `admin.describe_configs`, this function applies
    `timeout_ms` and raises an exception for the result's error code."""
    manager = admin._manager
    request = admin._describe_configs_request([ConfigResource(ConfigResourceType.TOPIC, topic)])

    async def send_request() -> Any:
        return await manager.wait_for(manager.send(request), timeout_ms)

    [result] = manager.run(send_request).results
    if result.error_code:
        raise errors.for_code(result.error_code)(topic)
    return {config.name: config.value for config in result.configs}


def commit_permitted_offsets(
    consumer: Any, offsets: Mapping[TopicPartition, OffsetAndMetadata], timeout_ms: int
) -> dict[TopicPartition, errors.KafkaError]:
    """Commit `offsets`, and return the error for each unauthorized or nonexistent partition.

    Kafka commits the other partitions of such a request, but kafka-python fails the whole call.
    """
    coordinator = consumer._coordinator
    partition_errors: dict[TopicPartition, errors.KafkaError] = {}
    handle_response = coordinator._handle_offset_commit_response

    def handle_commit_response(sent_offsets: Any, sent_at: float, response: Any) -> None:
        partition_errors.clear()  # discard the errors of an earlier attempt
        for topic in response.topics:
            for partition in topic.partitions:
                if (error := errors.for_code(partition.error_code)) in _PARTITION_COMMIT_ERRORS:
                    partition_errors[TopicPartition(topic.name, partition.partition_index)] = error(
                        topic.name
                    )
                    partition.error_code = errors.NoError.errno
        handle_response(sent_offsets, sent_at, response)

    coordinator._handle_offset_commit_response = handle_commit_response
    try:
        consumer.commit(offsets, timeout_ms)
    finally:
        del coordinator._handle_offset_commit_response
    return partition_errors


def resume_join(consumer: Any) -> None:
    """Make the next poll complete a rebalance that is in progress.

    If added partitions trigger a rejoin and a poll ends before SyncGroup completes, kafka-python
    abandons the join. The member then sends no heartbeats, and never detects its eviction.
    """
    consumer._coordinator.request_rejoin()


def track_open_transactions(consumer: Any) -> Mapping[TopicPartition, range]:
    """Return a mapping that each poll updates with the offsets that open transactions withhold
    from a partition. Fetch responses carry this, but kafka-python discards it.

    This also preserves a position's leader epoch across an empty fetch. kafka-python resets it,
    and then cannot detect that a new leader has truncated the log.
    """
    fetcher, parse = consumer._fetcher, consumer._fetcher._parse_fetched_data
    is_read_committed = consumer.config["isolation_level"] == "read_committed"
    unstable_offsets: dict[TopicPartition, range] = {}

    def parse_fetched_data(fetch: Any) -> Any:
        records = parse(fetch)
        if records is not None:
            partition, data = fetch.topic_partition, fetch.partition_data
            if is_read_committed and data.last_stable_offset >= 0:
                unstable_offsets[partition] = range(data.last_stable_offset, data.high_watermark)
            state = consumer._subscription.assignment[partition]
            records.leader_epoch = state.position.leader_epoch
        return records

    fetcher._parse_fetched_data = parse_fetched_data
    return unstable_offsets


def close_producer(producer: Any) -> None:
    """Close `producer` immediately, discarding unsent records. Flush first to deliver them."""
    try:
        producer.close(timeout=0)
    except errors.KafkaError:
        # KafkaProducer.close() flushes first, and raises before it has released any resource.
        producer.flush = lambda timeout: None
        producer.close(timeout=0)


def enable_batch_polling(consumer: Any) -> None:
    """Make `consumer.poll` return one record per batch. The record's value is a 1-tuple that
    contains the batch, still compressed."""
    consumer._fetcher.PartitionRecords = _PartitionRecords


def get_batch_payload(batch: DefaultRecordBatch) -> memoryview:
    """Return the bytes that follow the header of `batch`, without decompressing them."""
    return memoryview(batch._buffer)[batch._pos :]


class _OpaqueBatch(DefaultRecordBatch):
    """Iterates as a single record, at the batch's last offset, whose value contains the batch."""

    __slots__ = ()

    def __iter__(self) -> Iterator[DefaultRecord]:
        # The size must be accurate: without a fetch session, kafka-python rotates a partition to
        # the end of the next fetch request only if it has read bytes from that partition.
        return iter([DefaultRecord(self.size_in_bytes, self.last_offset, -1, 0, None, (self,), [])])


class _OpaqueBatchReader:
    def __init__(self, records: Any) -> None:
        self._records = records

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        if isinstance(batch, DefaultRecordBatch) and not batch.is_control_batch:
            batch.__class__ = _OpaqueBatch
        return batch


class _PartitionRecords(Fetcher.PartitionRecords):
    def __init__(self, offset: int, partition: Any, records: Any, **options: Any) -> None:
        super().__init__(offset, partition, _OpaqueBatchReader(records), **options)

    def _contains_abort_marker(self, batch: Any) -> bool:
        """Handle a control batch emptied by compaction, for which kafka-python raises an error."""
        return bool(batch.records_count and super()._contains_abort_marker(batch))
