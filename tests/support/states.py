"""Small states for tests. `python -m tests.support.states DIR` writes one of the current format."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from ripplewalk.engine.cluster.transport import connect_in_process
from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events, Reject
from ripplewalk.engine.pipeline.opening import open_pipeline
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.reader import StateReader

MEMORY_LIMIT = 1 << 28


def open_test_pipeline(
    directory, id_prefixes=(), relations=(), connect=connect_in_process, **settings
):
    engine_settings = EngineSettings.model_validate({"threads": 1, **settings})
    return open_pipeline(
        Path(directory), engine_settings, MEMORY_LIMIT, id_prefixes, relations, connect
    )


def build_test_batch(*edges, source="edges:0", position=None, rejects=()):
    """Build a batch. Each edge is (src, dst), optionally followed by weight, time, op, relation."""
    padded_edges = [(*edge, *(1.0, np.nan, ADD, "")[len(edge) - 2 :]) for edge in edges]
    columns = [[edge[index] for edge in padded_edges] for index in range(6)]
    return Batch(source, Events.from_columns(*columns), position, list(rejects))


def build_erase_event(vertex):
    return vertex, vertex, 1.0, np.nan, ERASE


def build_remove_event(src, dst, relation=""):
    return src, dst, 1.0, np.nan, REMOVE, relation


def build_ring_edges(count, prefix="v"):
    return [(f"{prefix}{index}", f"{prefix}{(index + 1) % count}") for index in range(count)]


def train_until_idle(pipeline):
    while pipeline.engine.train_next_round():
        pass


def write_trained_state(directory, edges, **settings):
    """Write a trained state, and return its embeddings by model and vertex id."""
    with open_test_pipeline(directory, **settings) as pipeline:
        pipeline.apply_batch(build_test_batch(*edges, position={"offset": len(edges)}))
        train_until_idle(pipeline)
        return get_vectors_by_model(pipeline)


def get_vectors_by_model(pipeline):
    view, vertex_ids = pipeline.engine.view, pipeline.engine.ids.vertex_ids
    rows = np.arange(len(vertex_ids))
    return {
        model: {
            vertex_id: vector.tolist()
            for vertex_id, vector in zip(vertex_ids, view.get_embeddings(model, rows), strict=True)
            if vertex_id is not None
        }
        for model in view.widths
    }


def get_edge_map(state):
    """Return {(src, dst): (weight, time or None)} for a pipeline or a reader. Undirected pairs
    are sorted. The key of an edge in a named relation ends with the relation name."""
    if isinstance(state, StateReader):
        store, settings = state, state.settings
        vertex_ids, edges = state.vertex_ids, np.concatenate(list(state.read_edges_by_relation()))
    else:
        store, settings = state.store, state.engine.settings
        vertex_ids = state.engine.ids.vertex_ids
        edges = state.engine.graph.get_edges_in_range(0, len(vertex_ids))
    order = tuple if settings.graph.directed else sorted
    relation_suffixes = [(name,) if name else () for name in store.head.relations.names]
    graph = {
        (*order((vertex_ids[src], vertex_ids[dst])), *relation_suffixes[relation]): (
            weight,
            None if np.isnan(time) else time,
        )
        for src, dst, weight, time, relation in edges.tolist()
    }
    assert len(graph) == len(edges)
    return graph


def write_sample_state(directory, shards=1):
    """Write a state with every key type: blocks, rows, rejects, the ranker, a tombstone and a
    log. One edge of a named relation is in a block, and one is in the log."""
    settings = {"dimensions": 16, "cluster": {"shards": shards}}
    with open_test_pipeline(directory, relations=["liked"], **settings) as pipeline:
        edges = [
            (src, dst, 1.5, 1000.0 + index) for index, (src, dst) in enumerate(build_ring_edges(12))
        ]
        liked, reject = ("v2", "v3", 4.0, 1020.0, ADD, "liked"), Reject(7, "not JSON", b"{oops")
        pipeline.apply_batch(
            build_test_batch(*edges, ("张三", "v0"), ("v1", "v1"), liked, rejects=[reject])
        )
        train_until_idle(pipeline)
    pipeline = open_test_pipeline(directory, relations=["liked"])
    liked = "v7", "v8", 3.0, 1030.0, ADD, "liked"
    logged = build_test_batch(
        build_erase_event("v5"), ("new", "v0", 2.0), liked, position={"offset": 17}
    )
    pipeline.apply_batch(replace(logged, timestamps=np.full(3, 2000.0)))
    pipeline.store.commit_changes()
    pipeline.close()


if __name__ == "__main__":
    write_sample_state(sys.argv[1], *map(int, sys.argv[2:]))
