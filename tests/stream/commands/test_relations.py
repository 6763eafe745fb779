"""End-to-end tests of relations, from the input mapping to query responses."""

import json
import time

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.encoder import get_feed_settings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.evaluate.history import History
from tests.support.states import build_remove_event, build_test_batch, get_edge_map

SHOP_MAPPING = {
    "op": "action",
    "edges": [
        {"add": ["buy"], "relation": "bought", "weight_scale": 5},
        {"add": ["wish"], "remove": ["unwish"], "relation": "wished"},
    ],
}


def read_stored_weights(ripplewalk):
    with StateReader.open_state(ripplewalk.directory / "state") as reader:
        return {key: weight for key, (weight, _) in get_edge_map(reader).items()}


def test_removing_one_relation_keeps_the_other_and_queries_filter_by_relation(ripplewalk, broker):
    broker.create_topic(partitions=2)
    ripplewalk.settings |= broker.get_cli_settings()
    (ripplewalk.directory / "config.yaml").write_text(json.dumps({"input": SHOP_MAPPING}))
    now = int(time.time() * 1000)
    events = ["ann pen buy", "ann pen wish", "ann ink wish", "ann pen unwish", "bob ink buy"]
    records = [dict(zip(("src", "dst", "action"), item.split(), strict=True)) for item in events]
    broker.send_records(records, partition=1, timestamp_ms=now - 10_000)
    first = json.loads(ripplewalk("run", "--dry-run", 1).stdout)
    assert (first["relation"], first["weight"]) == ("bought", 5)
    daemon = ripplewalk.start("run").wait_until_trained(5)

    def get_ids(path, field):
        status, body = daemon.get(path)
        assert status == 200, body
        return {item if isinstance(item, str) else item["id"] for item in json.loads(body)[field]}

    assert get_ids("/v1/neighbours?id=ann", "neighbours") == {"pen", "ink"}
    assert get_ids("/v1/neighbours?id=ann&relations=wished", "neighbours") == {"ink"}
    assert get_ids("/v1/recommend?id=ann", "recommended") == {"bob"}
    assert get_ids("/v1/recommend?id=ann&relations=bought", "recommended") == {"bob", "ink"}
    similar = "/v1/similar?id=ann&exclude_neighbours=true&relations=bought"
    assert get_ids(similar, "similar") == {"bob", "ink"}
    assert get_ids(f"{similar}&relations=wished", "similar") == {"bob"}
    assert daemon.get("/v1/neighbours?id=ann&relations=bougt")[0] == 422
    assert daemon.get("/v1/similar?id=ann&relations=bought")[0] == 422
    assert daemon.stop() == 0
    for command in ("similar", "recommend"):
        lines = ripplewalk(command, "ann", "--relation", "bought").stdout.splitlines()
        assert {line.split()[0] for line in lines} == {"bob", "ink"}
    assert ripplewalk.inspect_state()["relations"]["bought"] == {"edges": 2, "total_weight": 10}

    # An erase older than all of ann's events makes the daemon reread those events.
    expected = {
        ("ann", "pen", "bought"): 5,
        ("ann", "ink", "wished"): 1,
        ("bob", "ink", "bought"): 5,
    }
    assert read_stored_weights(ripplewalk) == expected
    broker.send_records([{"src": "ann", "action": "erase"}], partition=0, timestamp_ms=now - 20_000)
    mapping_with_erase = {**SHOP_MAPPING, "edges": [*SHOP_MAPPING["edges"], {"erase": ["erase"]}]}
    (ripplewalk.directory / "config.yaml").write_text(json.dumps({"input": mapping_with_erase}))
    ripplewalk("run", "--until-idle")
    with StateReader.open_state(ripplewalk.directory / "state") as reader:
        assert reader.head.erasures == 1
    assert read_stored_weights(ripplewalk) == expected


def test_feed_does_not_scale_weights_twice(ripplewalk, broker):
    broker.create_topic()
    ripplewalk.settings |= broker.get_cli_settings() | {
        "input.relation": "x",
        "input.weight_scale": 0.1,
    }
    ripplewalk("feed", "-", input="a b 3\n")
    assert [json.loads(record.value)["weight"] for record in broker.read_records()] == [3]
    for mapping in (SHOP_MAPPING, {"relation": "bought"}):
        with pytest.raises(UsageError, match="feed would lose"):
            get_feed_settings(InputSettings(**mapping, topics={"plain": {}}), "plain")


@pytest.mark.parametrize(("scale", "weight"), [(1e30, b"2"), (1e-300, b"1e-300")])
def test_scaled_weight_out_of_range_is_rejected(scale, weight):
    record = b'{"src": "a", "dst": "b", "weight": %b}' % weight
    events, [reject], _ = Decoder(InputSettings(weight_scale=scale)).decode_records(
        [record], [0], [0]
    )
    assert not events
    assert "times weight_scale" in reject.reason


def test_evaluate_applies_removal_only_to_its_relation():
    bought = build_test_batch(("a", "b"), build_remove_event("a", "b", "wished")).events
    [events] = History.from_events([bought], directed=False).iterate_batches()
    assert events.relation.tolist() == ["", "wished"]
    assert len(History.from_events([bought], directed=False).select_final_links()) == 1
