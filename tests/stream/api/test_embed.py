import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ripplewalk
from ripplewalk import UsageError

KARATE = nx.karate_club_graph()
PAIRS = list(KARATE.edges())
FRAME = pd.DataFrame(PAIRS, columns=["source", "target"])


def embed_graph(edges, **options):
    return ripplewalk.embed_graph(edges, dimensions=16, threads=1, **options)


@pytest.mark.parametrize(
    "edges",
    [FRAME, pl.from_pandas(FRAME), pa.table(FRAME), np.array(PAIRS), iter(PAIRS)],
    ids=lambda edges: type(edges).__module__,
)
def test_every_table_type_gives_the_same_vectors_and_integer_ids(edges):
    expected, actual = embed_graph(PAIRS), embed_graph(edges)
    assert actual.ids == expected.ids and {type(vertex_id) for vertex_id in actual.ids} == {int}
    assert actual.vectors.dtype == np.float32
    np.testing.assert_array_equal(actual.vectors, expected.vectors)


def test_file_gives_the_vectors_of_its_frame(tmp_path):
    FRAME.to_csv(tmp_path / "edges.csv", index=False)
    FRAME.to_parquet(tmp_path / "edges.parquet")
    expected, actual = embed_graph(FRAME), embed_graph(tmp_path / "edges.csv")
    assert actual.ids == list(map(str, expected.ids))
    np.testing.assert_array_equal(actual.vectors, expected.vectors)
    assert embed_graph(str(tmp_path / "edges.csv"), id_type=int).ids == expected.ids
    assert embed_graph(tmp_path / "edges.parquet").ids == expected.ids


@pytest.mark.parametrize(("model", "width"), [("deepwalk", 16), ("line", 32), ("line1", 16)])
def test_vectors_separate_two_communities(model, width):
    embeddings = embed_graph(nx.barbell_graph(10, 0), model=model)
    assert embeddings.ids == list(range(20)) and embeddings.vectors.shape == (20, width)
    centered = embeddings.vectors - embeddings.vectors.mean(axis=0)
    assert (centered @ (centered[1] - centered[18]) > 0).tolist() == [True] * 10 + [False] * 10


def test_isolated_nodes_keep_their_position_and_are_reported():
    graph = nx.Graph()
    graph.add_nodes_from(["alone", (0, 1), "b", "loop"])
    graph.add_edges_from([("b", (0, 1)), ("loop", "loop")])
    with pytest.warns(UserWarning, match="2 isolated vertices"):
        embeddings = embed_graph(graph)
    assert embeddings.ids == list(graph) and embeddings.isolated == ["alone", "loop"]
    assert embeddings.vectors.any(axis=1).tolist() == [False, True, True, False]
    np.testing.assert_array_equal(embeddings[0, 1], embeddings.vectors[1])


def test_vectors_equal_an_embedders():
    with ripplewalk.Embedder(models=["deepwalk"], dimensions=16, threads=1) as embedder:
        embedder.add_edges(PAIRS)
        embedder.train_pending()
        np.testing.assert_array_equal(embed_graph(PAIRS).vectors, embedder.get_vectors().vectors)


def test_to_pandas_joins_without_a_cast():
    embeddings = embed_graph(FRAME)
    assert np.asarray(embeddings).shape == (34, 16)
    joined = FRAME.join(embeddings.to_pandas(), on="target")
    np.testing.assert_array_equal(joined[list(range(16))], embeddings[FRAME["target"]])


def test_settings_come_from_config_and_keywords_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIPPLEWALK_DIMENSIONS", "6")
    (tmp_path / "config.yaml").write_text("dimensions: 4\nstate: state\n")
    for options, width in [({}, 128), ({"config": "config.yaml"}, 4)]:
        assert ripplewalk.embed_graph(PAIRS, **options).vectors.shape[1] == width
    assert embed_graph(PAIRS, config="config.yaml").vectors.shape[1] == 16
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "node2vec"}, "unknown model 'node2vec'"),
        ({"directed": True}, "Did you mean graph.directed"),
        ({"graph": {"directd": True}}, "Did you mean graph.directed"),
        ({"deepwalk": {"walks": -1}}, "deepwalk.walks: should be greater"),
        ({"state": "state"}, "use Embedder"),
        ({"id_type": float}, "id_type must be str or int"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        embed_graph(PAIRS, **options)


@pytest.mark.parametrize("edges", [[], FRAME[:0], nx.Graph()], ids=["list", "frame", "graph"])
def test_empty_input_gives_no_vectors(edges):
    assert embed_graph(edges).vectors.shape == (0, 16)
