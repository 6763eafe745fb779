"""Kafka failure scenarios, tested against a daemon process."""

import json
import signal
import time
from collections import Counter
from contextlib import closing

import psutil
import pytest
from kafka import OffsetAndMetadata, TopicPartition, errors
from kafka.protocol.consumer import OffsetCommitRequest

from ripplewalk.stream.kafka.clients import make_consumer
from ripplewalk.stream.kafka.consumer.reader import _STALL_SECONDS
from ripplewalk.stream.kafka.consumer.source import _IDLE_POLL_INTERVAL_SECONDS
from tests.stream.decode.registry.test_avro import VALID_RECORD, registry  # noqa: F401
from tests.stream.kafka.gateway import Gateway, create_certificate
from tests.stream.kafka.readers import count_pairs, make_edges, read_stored_graph
from tests.support.brokers import MockBroker


@pytest.fixture(autouse=True)
def _use_ephemeral_port(ripplewalk):
    ripplewalk.settings["http.port"] = 0


def wait_until_unready(daemon, expected):
    def has_expected_error():
        status, text = daemon.get("/readyz")
        return status == 503 and expected in text

    daemon.wait_until(has_expected_error, f"/readyz to report {expected!r}")


def wait_for_metric(daemon, name, min_value=1):
    daemon.wait_until(lambda: daemon.get_metrics().get(f"ripplewalk_{name}", 0) >= min_value, name)


def stop_and_read_graph(daemon, directory):
    assert daemon.stop() == 0, daemon.log
    return read_stored_graph(directory / "state")


def test_daemon_recovers_from_broker_outage_at_startup_and_during_run(
    ripplewalk, faulty_broker, tmp_path
):
    broker = faulty_broker
    broker.create_topic(partitions=2)
    broker.send_records(make_edges(0, 20))
    broker.stop_broker()
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings())
    for count in (20, 40):
        wait_until_unready(daemon, f"cannot reach Kafka at {broker.brokers[0]}")
        assert daemon.get_metrics()["ripplewalk_kafka_connected"] == 0
        assert daemon.get("/healthz")[0] == 200
        broker.start_broker()
        broker.send_records(make_edges(count, count + 20))
        daemon.wait_until_trained(count + 20).wait_until_ready()
        assert daemon.get_metrics()["ripplewalk_kafka_connected"] == 1
        broker.stop_broker()
    wait_until_unready(daemon, "cannot reach Kafka")
    assert stop_and_read_graph(daemon, tmp_path) == count_pairs(0, 60)
    assert len(daemon.log.splitlines()) < 40


def test_daemon_reads_late_created_topic_added_partition_and_all_codecs(
    ripplewalk, faulty_broker, tmp_path
):
    broker = faulty_broker
    options = broker.options | {"metadata_max_age_ms": 300}
    with Gateway(broker) as gateway:
        daemon = ripplewalk.start("run", settings=broker.get_cli_settings(options=options))
        wait_until_unready(daemon, f"topic {broker.topic} does not exist yet")
        gateway.partitions = 1
        broker.create_topic(partitions=2)
        for index, codec in enumerate(("gzip", "snappy", "lz4", "zstd")):
            broker.send_records(make_edges(50 * index, 50 * index + 50), compression_type=codec)
        daemon.wait_until_trained(200).wait_until_ready()
        assert (
            f'ripplewalk_partition_lag{{partition="{broker.topic}:1"}}' not in daemon.get_metrics()
        )
        gateway.partitions = 2
        broker.send_records(make_edges(200, 220), partition=1)
        daemon.wait_until_trained(220)
        assert stop_and_read_graph(daemon, tmp_path) == count_pairs(0, 220)
        assert broker.get_committed_offsets() == [200, 20]


def test_empty_state_ignores_group_offsets_and_failed_commit_is_retried(
    ripplewalk, faulty_broker, tmp_path
):
    broker = faulty_broker
    partition = TopicPartition(broker.create_topic(), 0)
    broker.send_records(make_edges(0, 20))
    with closing(make_consumer(broker.get_kafka_settings(), group_id=broker.group)) as consumer:
        consumer.commit({partition: OffsetAndMetadata(15)})
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings()).wait_until_trained(20)
    daemon.wait_until(lambda: broker.get_committed_offsets() == [20], "a commit")
    broker.inject_errors(OffsetCommitRequest, errors.UnknownError, errors.IllegalGenerationError)
    broker.send_records(make_edges(20, 30))
    wait_for_metric(daemon, "failed_commits_total", 2)
    daemon.wait_until(lambda: broker.get_committed_offsets() == [30], "a later commit")
    assert stop_and_read_graph(daemon, tmp_path) == count_pairs(0, 30)


def test_retention_gap_or_cluster_change_stops_daemon_unless_on_gap_is_skip(
    ripplewalk, faulty_broker, tmp_path
):
    broker = faulty_broker
    broker.create_topic()
    broker.send_records(make_edges(0, 10))
    ripplewalk("run", "--until-idle", settings=broker.get_cli_settings())
    broker.send_records(make_edges(10, 15))
    broker.send_records(make_edges(15, 20))
    broker.delete_records(15)
    error = ripplewalk("run", settings=broker.get_cli_settings(), status=1).stderr
    assert "offset 10, but retention has deleted all before 15" in error
    assert "kafka.on_gap=skip" in error
    with closing(MockBroker()) as other:
        other.send_records(make_edges(100, 130), other.create_topic(broker.topic))
        settings = other.get_cli_settings(topics=[broker.topic])
        assert "another cluster" in ripplewalk("run", settings=settings, status=1).stderr
    assert read_stored_graph(tmp_path / "state") == count_pairs(0, 10)
    ripplewalk("run", "--until-idle", settings=broker.get_cli_settings(on_gap="skip"))
    assert read_stored_graph(tmp_path / "state") == count_pairs(0, 10) + count_pairs(15, 20)


def test_recreated_topic_stops_daemon_even_with_higher_end_offset(
    ripplewalk, admin_broker, tmp_path
):
    broker = admin_broker
    broker.create_topic()
    broker.send_records(make_edges(0, 10))
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings()).wait_until_trained(10)
    daemon.popen.send_signal(signal.SIGSTOP)
    process = psutil.Process(daemon.popen.pid)
    daemon.wait_until(
        lambda: process.status() == psutil.STATUS_STOPPED, "the daemon to be suspended"
    )
    broker.delete_topic()
    broker.create_topic()
    broker.send_records(make_edges(10, 20))
    broker.send_records(make_edges(20, 50))
    # The sleep is the fault under test: a suspension that is longer than the longest poll.
    time.sleep(_IDLE_POLL_INTERVAL_SECONDS + _STALL_SECONDS + 0.1)
    daemon.popen.send_signal(signal.SIGCONT)
    assert daemon.wait() == 1
    assert "deleted and recreated" in daemon.log
    assert read_stored_graph(tmp_path / "state") == count_pairs(0, 10)


def test_standby_restored_from_backup_takes_over_with_complete_graph(
    ripplewalk, admin_broker, tmp_path
):
    broker = admin_broker
    broker.create_topic(partitions=4)
    broker.send_records(make_edges(0, 20))
    writer = ripplewalk.start("run", settings=broker.get_cli_settings())
    writer.wait_until(lambda: broker.get_committed_offsets() == [5] * 4, "a commit")
    ripplewalk("backup", "spare")
    broker.send_records(make_edges(20, 40))
    writer.wait_until(lambda: broker.get_committed_offsets() == [10] * 4, "a commit")
    standby = ripplewalk.start("run", "--state", "spare", settings=broker.get_cli_settings())
    wait_until_unready(standby, "standby")
    broker.send_records(make_edges(40, 60))
    writer.wait_until_trained(60)
    assert standby.get_metrics()["ripplewalk_graph_edges"] == 20
    writer.kill()
    broker.send_records(make_edges(60, 80))
    standby.wait_until_trained(80).wait_until_ready()
    wait_for_metric(standby, "writer")
    assert standby.stop() == 0
    assert read_stored_graph(tmp_path / "spare") == count_pairs(0, 80)


@pytest.mark.needs("openssl")
def test_sasl_ssl_connects_without_leaking_password(ripplewalk, faulty_broker, tmp_path):
    broker, secret = faulty_broker, "s3cret-w0rd"
    broker.create_topic()
    broker.send_records(make_edges(0, 10))
    options = broker.options | {
        "security_protocol": "SASL_SSL",
        "ssl_cafile": "broker.pem",
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": "me",
    }
    env = {"RIPPLEWALK_KAFKA__OPTIONS__SASL_PLAIN_PASSWORD": secret}
    with Gateway(broker, create_certificate(tmp_path), secret):
        settings = broker.get_cli_settings(options=options) | {"log_level": "debug"}
        daemon = ripplewalk.start("run", settings=settings, env=env).wait_until_trained(10)
        status, snapshot = daemon.post("/v1/snapshots", {})
        outputs = [snapshot, daemon.get("/metrics")[1]]
        assert stop_and_read_graph(daemon, tmp_path) == count_pairs(0, 10)
    outputs.append(ripplewalk("inspect", "--json", settings=settings, env=env).stdout)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert status < 300
    assert secret not in "".join(outputs)
    assert secret.encode() not in written  # `written` has the log, state and manifest contents


def test_renamed_field_pauses_topic_without_losing_edges(ripplewalk, broker, tmp_path):
    topics = [broker.create_topic(), broker.create_topic(broker.generate_unique_name("other"))]
    dead_letter_topic = broker.create_topic(broker.generate_unique_name("dead"))
    settings = broker.get_cli_settings(topics=topics, dead_letters=dead_letter_topic)
    broker.send_records([*make_edges(0, 10), *make_edges(10, 400, "from")])
    daemon = ripplewalk.start("run", settings=settings)
    wait_for_metric(daemon, 'events_total{result="rejected"}', 390)
    broker.send_records(make_edges(400, 1200, "from"))
    wait_until_unready(daemon, f"topic {topics[0]} is paused")
    broker.send_records(make_edges(1200, 1210), topics[1])
    daemon.wait_until_trained(20)
    assert daemon.get_metrics()["ripplewalk_paused_topics"] == 1
    assert daemon.stop() == 0
    assert broker.get_committed_offsets() == [10]
    assert len(daemon.log.splitlines()) < 40
    assert (
        json.loads(broker.read_records(dead_letter_topic)[0].value) == make_edges(10, 11, "from")[0]
    )
    ripplewalk(
        "run", "--until-idle", settings=settings | {"input.topics": {topics[0]: {"src": "from"}}}
    )
    assert read_stored_graph(tmp_path / "state") == count_pairs(0, 1210)


def test_daemon_waits_for_unavailable_schema_registry(ripplewalk, broker, registry, tmp_path):  # noqa: F811
    broker.create_topic(partitions=2)
    broker.send_records([VALID_RECORD] * 6)
    registry.fault = (500, {"error_code": 50001})
    mapping = {"format": "avro", "src": "user.id", "dst": "card"}
    mapping["registry"] = {"url": f"http://127.0.0.1:{registry.server_port}"}
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings() | {"input": mapping})
    wait_until_unready(daemon, "schema registry")
    registry.fault = None
    daemon.wait_until_trained(6).wait_until_ready()
    assert daemon.get_metrics()['ripplewalk_events_total{result="rejected"}'] == 0
    assert stop_and_read_graph(daemon, tmp_path) == Counter({("007", "7"): 6})


def test_dump_plus_start_offsets_applies_each_event_once(ripplewalk, broker, tmp_path):
    topic = broker.create_topic(partitions=2)
    dumped, remaining = make_edges(0, 40), make_edges(20, 60)  # shared pairs must get weight 2
    broker.send_records(dumped + remaining)
    (tmp_path / "dump").mkdir()
    for start_index in (0, 20):
        rows = "".join(
            f"{edge['src']},{edge['dst']}\n" for edge in dumped[start_index : start_index + 20]
        )
        (tmp_path / "dump" / f"part-{start_index}.csv").write_text(f"src,dst\n{rows}")
    ripplewalk("run", "--input", "dump")
    result = ripplewalk("run", "--until-idle", settings=broker.get_cli_settings(), status=2)
    assert "kafka.start" in result.stderr
    start = {f"{topic}:0": 20, f"{topic}:1": 20}
    ripplewalk("run", "--until-idle", settings=broker.get_cli_settings(start=start))
    assert read_stored_graph(tmp_path / "state") == count_pairs(0, 40) + count_pairs(20, 60)
