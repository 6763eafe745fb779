from collections import Counter
from contextlib import closing

from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

from ripplewalk.stream.kafka.clients import make_producer
from tests.stream.decode.protos import compile_protos
from tests.stream.decode.registries import create_writer
from tests.stream.kafka.readers import read_stored_graph


def test_daemon_reads_protobuf_with_schema_ids_in_headers(
    ripplewalk, broker, empty_registry, tmp_path
):
    edge = compile_protos(tmp_path, edge="message Edge { string src = 1; int64 dst = 2; }")["Edge"]
    write = create_writer(
        empty_registry, lambda *args: ProtobufSerializer(edge, *args), in_header=True
    )
    negative_id = b"\0\x90\0\0\0\0", {}
    records = write(edge(src="a", dst=1)), negative_id, write(edge(src="b", dst=2))
    topic = broker.create_topic(partitions=1)
    with closing(make_producer(broker.get_kafka_settings())) as producer:
        for value, headers in records:
            producer.send(topic, value, headers=list(headers.items()))
        producer.flush(60)
    mapping = {"format": "protobuf", "registry": {"url": empty_registry.url, "token": "abc"}}
    ripplewalk("run", "--until-idle", settings=broker.get_cli_settings() | {"input": mapping})
    assert read_stored_graph(tmp_path / "state") == Counter([("1", "a"), ("2", "b")])
