from contextlib import closing

from kafka.admin import ConfigResource, ConfigResourceType

from ripplewalk.stream.kafka.producer import erasures


def test_erasures_topic_is_created_with_unlimited_retention(admin_broker):
    settings = admin_broker.get_kafka_settings()
    erasures.send_erasures(settings, ["alice"], min_timestamp=0, end_positions={})
    with closing(admin_broker.create_admin_client()) as admin:
        topic = ConfigResource(ConfigResourceType.TOPIC, settings.erasures_topic)
        configs = admin.describe_configs([topic], config_filter="all")["topic"][topic.name]
    expected = {"cleanup.policy": "delete", "retention.bytes": "-1", "retention.ms": "-1"}
    assert {name: configs[name]["value"] for name in expected} == expected
