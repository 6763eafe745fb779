import json
from contextlib import closing

import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import Batch
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.surprises.reporter import SurpriseReporter
from ripplewalk.stream.surprises.settings import SurprisesSettings
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.processes import wait_until

GRAPH = generate_block_model(300, 3400, mixing=0.05)


def score_last_edges(kafka=None, **settings):
    engine = apply_and_train(create_test_engine(), GRAPH[:3000].to_events())
    watch = SurpriseReporter(SurprisesSettings(**settings), kafka, engine.view, "space")
    new_batch = Batch("edges:0", GRAPH[3000:].to_events(), None)
    watch.handle_apply_result(new_batch, engine.apply_events(new_batch.events))
    return watch


def is_cross_community(edge):
    return GRAPH.labels[int(edge["src"])] != GRAPH.labels[int(edge["dst"])]


def test_topic_receives_top_surprises_after_outage(faulty_broker):
    topic = faulty_broker.create_topic("odd")
    faulty_broker.stop_broker()
    watch = score_last_edges(faulty_broker.get_kafka_settings(), topic=topic, share=0.02)
    with closing(watch):
        faulty_broker.start_broker()
        wait_until(lambda: len(faulty_broker.read_records(topic)) >= 8, "the surprises")
    sent = [json.loads(record.value) for record in faulty_broker.read_records(topic)]
    assert {edge.pop("space_id") for edge in sent} == {"space"}
    assert sorted(sent, key=lambda edge: edge["score"]) == watch.get_top_surprises(8)
    assert all(map(is_cross_community, sent))


def test_min_degree_filters_list_but_not_file(tmp_path):
    top = score_last_edges(min_degree=22, file=tmp_path / "scores").get_top_surprises(1000)
    written = map(json.loads, (tmp_path / "scores").read_text().splitlines())
    has_min_degree = [min(edge["src_degree"], edge["dst_degree"]) >= 22 for edge in written]
    assert len(has_min_degree) == 400 and 0 < len(top) == sum(has_min_degree) < 400


def test_unwritable_file_fails_at_startup(tmp_path):
    with pytest.raises(RipplewalkError, match=r"surprises\.file.*missing"):
        SurpriseReporter(
            SurprisesSettings(file=tmp_path / "missing" / "x"), None, create_test_engine().view, ""
        )


def test_replay_writes_backtest_scores(ripplewalk, tmp_path):
    GRAPH.write_tsv(tmp_path / "edges.tsv")
    ripplewalk("run", "--input", "edges.tsv", "--step", 1700, settings={"surprises.file": "out"})
    edges = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    lines = (tmp_path / "edges.tsv").read_text().splitlines()
    assert len(edges) > 1650
    assert all(lines[edge["offset"] - 1] == f"{edge['src']}\t{edge['dst']}" for edge in edges)
    assert sum(map(is_cross_community, sorted(edges, key=lambda edge: edge["score"])[:20])) >= 16
