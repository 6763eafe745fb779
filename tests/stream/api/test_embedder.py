import gc
import json
import signal
import sqlite3
import subprocess
import sys
import threading

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ripplewalk import Embedder, RipplewalkError, UnknownVertexError, UsageError
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.api import worker

PAIRS = list(nx.karate_club_graph().edges())


@pytest.fixture(params=["memory", "state"])
def embedder(request, tmp_path):
    state = tmp_path / "state" if request.param == "state" else None
    with Embedder(state, dimensions=8, threads=1, id_type=int) as embedder:
        yield embedder


@pytest.fixture
def read_manifest(tmp_path):
    def read_manifest(embedder):
        embedder.train_pending()
        embedder.export_snapshot(tmp_path / "out")
        return json.loads((tmp_path / "out/manifest.json").read_text())

    return read_manifest


def test_add_remove_and_erase_change_the_graph(embedder, read_manifest):
    embedder.add_edges(PAIRS)
    embedder.remove_edges([(0, 1), (0, 999)])
    embedder.erase_vertices([33, 999])
    manifest = read_manifest(embedder)
    assert (manifest["vertices"], manifest["edges"]) == (33, 78 - 1 - 17)
    with pytest.raises(UnknownVertexError):
        embedder.get_vectors([33])
    embedder.add_edges([(33, 0)])
    assert read_manifest(embedder)["vertices"] == 34


def test_invalid_row_changes_nothing(embedder, read_manifest, tmp_path):
    embedder.add_edges(PAIRS)
    frame = pd.DataFrame({"src": range(70_000), "dst": 1, "weight": 1.0})
    frame.loc[69_999, "weight"] = -np.inf
    with pytest.raises(UsageError, match=r"69,?999.*weight.*inf"):
        embedder.add_edges(frame)
    frame.to_csv(tmp_path / "edges.csv", index=False)
    with pytest.raises(UsageError, match=r"edges.csv, line 70001.*weight.*inf"):
        embedder.add_edges(tmp_path / "edges.csv")
    assert read_manifest(embedder)["total_weight"] == 78


def test_file_resumes_and_can_be_removed(embedder, read_manifest, tmp_path, caplog):
    (path := tmp_path / "edges.csv").write_text("src,dst\n1,2\n2,3\n")
    embedder.add_edges(path)
    path.write_text("src,dst\n1,2\n2,3\n3,4\n")
    embedder.add_edges(path)
    assert read_manifest(embedder)["total_weight"] == 3
    assert "skipped 2 events" in caplog.text
    embedder.remove_edges(path)
    assert read_manifest(embedder)["edges"] == 0


def test_first_input_can_make_the_graph_directed(embedder, read_manifest):
    embedder.add_edges([])
    embedder.add_edges(nx.DiGraph([(1, 2), (2, 1)]))
    embedder.add_edges([(1, 3), (3, 1)])
    embedder.add_edges(nx.Graph([(1, 4)]))
    manifest = read_manifest(embedder)
    assert manifest["settings"]["graph"]["directed"] and manifest["edges"] == 6


def test_graph_file_keeps_its_direction(embedder, read_manifest, tmp_path):
    nx.write_graphml(nx.DiGraph([(1, 2), (2, 1)]), tmp_path / "graph.graphml")
    embedder.add_edges(tmp_path / "graph.graphml")
    assert read_manifest(embedder)["edges"] == 2


def test_directed_input_is_refused_by_an_undirected_graph(embedder):
    embedder.add_edges(PAIRS)
    with pytest.raises(UsageError, match="the input is directed"):
        embedder.add_edges(nx.DiGraph([(1, 2)]))


def test_frame_is_not_read_as_its_column_labels(embedder):
    embedder.add_edges(PAIRS)
    with pytest.raises(UsageError, match="one column"):
        embedder.erase_vertices(pd.DataFrame([2, 3]))


def test_score_links_finds_frame_columns_by_name():
    with Embedder(graph={"directed": True}, models=["line2"]) as embedder:
        embedder.add_edges(PAIRS)
        embedder.train_pending()
        forward, backward = embedder.score_links([(0, 1), (1, 0)])
        frame = pd.DataFrame({"target": [1], "label": [0.5], "source": [0]})
        assert embedder.score_links(frame) == [pytest.approx(forward)] != [backward]


def test_config_file_can_name_the_state(tmp_path):
    (config := tmp_path / "settings.yaml").write_text(f"state: {tmp_path / 'state'}\n")
    with Embedder(config=config) as embedder:
        embedder.add_edges([(1, 2)])
        embedder.train_pending()
    assert Embedder(config=config, read_only=True).get_vectors().ids == ["1", "2"]


def test_use_in_another_process_is_refused(embedder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="after a fork"):
        patch.setattr("os.getpid", lambda: 0)
        embedder.get_vectors()


def test_untrained_vectors_are_reported(embedder):
    embedder.add_edges([(1, 2)])
    with pytest.warns(UserWarning, match="train_pending"):
        assert embedder.get_vectors().untrained == [1, 2]
    embedder.train_pending()
    assert embedder.get_vectors().untrained == []


def test_iterator_is_consumed_on_the_calling_thread(embedder, read_manifest):
    database = sqlite3.connect(":memory:")
    embedder.add_edges(database.execute("select 1, 2 union select 2, 3"))
    database.close()
    assert read_manifest(embedder)["edges"] == 2


def test_edges_expire_by_event_time(read_manifest):
    with Embedder(dimensions=8, graph={"expire_after": "1h"}) as embedder:
        for index in range(30):
            embedder.add_edges([(index, index + 1, 1, 1_700_000_000 + 350 * index)])
        assert read_manifest(embedder)["edges"] == 11


@pytest.mark.parametrize("method_name", ["apply_events", "train_next_round"])
def test_embedder_is_usable_after_an_interrupt(embedder, read_manifest, monkeypatch, method_name):
    method, is_interrupted = getattr(Engine, method_name), threading.Event()

    def interrupt_main_thread(*arguments):
        if not is_interrupted.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            is_interrupted.wait(60)
        return method(*arguments)

    monkeypatch.setattr(Engine, method_name, interrupt_main_thread)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        embedder.add_edges(PAIRS)
        embedder.train_pending()
    is_interrupted.set()
    signal.signal(signal.SIGINT, previous_handler)
    manifest = read_manifest(embedder)
    assert (manifest["total_weight"], manifest["untrained_vertices"]) == (78, 0)


def test_long_operation_shows_a_progress_bar_in_a_notebook(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(worker, "_BAR_DELAY_SECONDS", 0)
    with Embedder() as embedder:
        embedder.add_edges(PAIRS)
        embedder.train_pending()
    assert "training: 100%" in capsys.readouterr().err


def test_embedders_are_independent():
    with Embedder(dimensions=4) as first, Embedder(dimensions=6) as second:
        for embedder, edges in (first, [("a", "b")]), (second, PAIRS):
            embedder.add_edges(edges)
            embedder.train_pending()
        assert first.get_vectors().vectors.shape == (2, 4)
        assert second.get_vectors().vectors.shape == (34, 6)
    with pytest.raises(UsageError, match="closed"):
        first.get_vectors()


@pytest.mark.parametrize("shard_count", [1, 2])
def test_state_is_locked_durable_and_readable(tmp_path, shard_count):
    writer = Embedder(tmp_path, dimensions=8, cluster={"shards": shard_count})
    writer.add_edges(PAIRS)
    writer.train_pending()
    expected, similar = writer.get_vectors(), writer.find_similar(0)
    with pytest.raises(RipplewalkError, match="in use"):
        Embedder(tmp_path)
    with Embedder(tmp_path, read_only=True) as reader:
        np.testing.assert_array_equal(reader.get_vectors(expected.ids).vectors, expected.vectors)
        assert reader.find_similar(0)[0].id == similar[0].id
        with pytest.raises(UsageError, match="read_only"):
            reader.add_edges(PAIRS)
    writer.add_edges([("new", 0)])
    del writer
    gc.collect()
    with Embedder(tmp_path) as reopened:
        reopened.train_pending()
        assert reopened.get_vectors().vectors.shape == (35, 8)


def test_daemon_takes_over_a_state(tmp_path, broker, ripplewalk):
    with Embedder(state := tmp_path / "notebook", dimensions=8) as embedder:
        embedder.add_edges(PAIRS)
        embedder.train_pending()
        space_id = embedder.get_vectors().space_id
    broker.create_topic()
    broker.send_records([{"src": "new", "dst": 0}])
    settings = broker.get_cli_settings() | {"http.port": 0, "kafka.start": "earliest"}
    ripplewalk("run", "--until-idle", "--state", state, settings=settings)
    with StateReader.open_state(state) as reader:
        assert (reader.space_id, reader.head.edges) == (space_id, 79)


PROCESS_STATE_SCRIPT = """
import atexit, gc, logging, multiprocessing, os, resource, signal, sys

class OptionalLibraryBlocker:
    def find_spec(name, *_):
        if name in ("pandas", "polars", "networkx", "scipy"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OptionalLibraryBlocker)
import ripplewalk
assert not {"numpy", "numba", "pydantic"} & sys.modules.keys()
import numba, numpy

def get_process_state():
    return (
        dict(os.environ), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(),
        [signal.getsignal(number) for number in signal.valid_signals()], numba.config.CACHE_DIR,
        list(logging.root.handlers), logging.getLogger("ripplewalk").level, numpy.geterr(),
        multiprocessing.get_start_method(allow_none=True), numpy.random.get_state()[1].tobytes(),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )

resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
before = get_process_state()
sys.modules["ipykernel"] = sys
ripplewalk.embed_graph([(1, 2)])
with ripplewalk.Embedder("state") as embedder:
    embedder.add_edges([(1, 2), (2, 3)])
    embedder.train_pending()
    embedder.find_similar(1), embedder.recommend_links(1)
assert get_process_state() == before
embedder = ripplewalk.Embedder("state")
embedder.erase_vertices([1])
atexit.register(lambda: embedder.close() or print("closed"))
"""


def test_api_needs_no_optional_library_and_changes_nothing_process_wide(tmp_path):
    command = [sys.executable, "-c", PROCESS_STATE_SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "closed\n"
