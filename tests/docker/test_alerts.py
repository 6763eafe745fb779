"""Check with promtool that each alert fires for its trigger series and for no other series."""

import subprocess
from pathlib import Path

import pytest
import yaml

ALERTS = Path(__file__).parents[2] / "docker" / "alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}

# Each series has one sample per minute for three hours.
HEALTHY = {
    "up": "1x180",
    "ripplewalk_loop_stalled_seconds": "0.1x180",
    "ripplewalk_kafka_connected": "1x180",
    "ripplewalk_standby": "0x180",
    "ripplewalk_consumer_lag": "20x180",
    (APPLIED := 'ripplewalk_events_total,result="applied"'): "0+1000x180",
    (REJECTED := 'ripplewalk_events_total,result="rejected"'): "0+1x180",
    "ripplewalk_paused_topics": "0x180",
    "ripplewalk_oldest_untrained_seconds": "1x180",
    "ripplewalk_link_auc": "0.9x120 0.88x59",
    "ripplewalk_memory_headroom_bytes": "500x180",
    "ripplewalk_memory_limit_bytes": "1000x180",
    (FAILED := 'ripplewalk_snapshots_total,result="failed"'): "0x60 1x119",
    "ripplewalk_shard_up": "1x100 0 1x78",
    "ripplewalk_shard_memory_headroom_bytes": "500x180",
    "ripplewalk_shard_memory_limit_bytes": "1000x180",
    "ripplewalk_replica_lag": "0x180",
    "ripplewalk_replica_connected": "1x180",
}
SILENT = {APPLIED: "5x180", REJECTED: "0x180"}
GROWING = "0+500x180"
CASES = {
    "healthy": (None, {}),
    "idle": (None, SILENT | {"ripplewalk_consumer_lag": "0x180"}),
    "catching up": (None, {"ripplewalk_consumer_lag": "900000-1000x180"}),
    "a standby": (
        None,
        SILENT | {"ripplewalk_standby": "1x180", "ripplewalk_consumer_lag": GROWING},
    ),
    "a short outage": (None, {"ripplewalk_kafka_connected": "1x178 0 0", "up": "1x179 0"}),
    "down": ("Down", {"up": "1x170 0x9"}),
    "no longer discovered": ("Down", {"up": "1x170 stale"}),
    "briefly not discovered": (None, {"up": "1x170 stale _x2 1x6"}),
    "removed long ago": (None, {"up": "1x100 stale"}),
    "reading nothing": ("Stalled", SILENT),
    "a stuck loop": ("Stalled", {"ripplewalk_loop_stalled_seconds": "0x170 60+60x9"}),
    "no broker": ("Stalled", {"ripplewalk_kafka_connected": "1x170 0x9"}),
    "falling behind": ("Lagging", {"ripplewalk_consumer_lag": GROWING}),
    "a replica falling behind": ("Lagging", {"ripplewalk_replica_lag": GROWING}),
    "overloaded": ("Stale", {"ripplewalk_oldest_untrained_seconds": "0+5x180"}),
    "bad records": ("Rejecting", {REJECTED: "0+50x180"}),
    "a paused topic": ("Rejecting", {"ripplewalk_paused_topics": "1x180"}),
    "worse predictions": ("QualityFalling", {"ripplewalk_link_auc": "0.9x120 0.7x59"}),
    "filling up": ("MemoryLow", {"ripplewalk_memory_headroom_bytes": "450-2x180"}),
    "a shard filling up": ("MemoryLow", {"ripplewalk_shard_memory_headroom_bytes": "450-2x180"}),
    "a lost shard": ("ShardAway", {"ripplewalk_shard_up": "1x170 0x9"}),
    "a failed snapshot": ("SnapshotFailed", {FAILED: "0x170 1x9"}),
    "a cut-off replica": ("ReplicaDisconnected", {"ripplewalk_replica_connected": "0x180"}),
}


def build_promtool_case(name, firing, overrides):
    def format_selector(series):
        metric, comma, labels = series.partition(",")
        return f'{metric}{{job="ripplewalk"{comma}{labels}}}'

    def get_expected_alerts(alert):
        if alert != f"Ripplewalk{firing}":
            return []
        labels = {"job": "ripplewalk"} | ({"result": "failed"} if FAILED in overrides else {})
        rule = RULES[alert]
        return [{"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}]

    return {
        "name": name,
        "interval": "1m",
        "input_series": [
            {"series": format_selector(series), "values": values}
            for series, values in (HEALTHY | overrides).items()
        ],
        "alert_rule_test": [
            {"eval_time": "180m", "alertname": alert, "exp_alerts": get_expected_alerts(alert)}
            for alert in RULES
        ],
    }


@pytest.mark.needs("promtool")
def test_alerts_fire_only_for_trigger_series(tmp_path):
    assert {f"Ripplewalk{firing}" for firing, _ in CASES.values() if firing} == set(RULES)
    tests = [build_promtool_case(name, *case) for name, case in CASES.items()]
    file = tmp_path / "tests.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
