"""Load the graphs of a data directory, create engines for them, and score their vectors.

The directory contains NAME/edges.tsv.gz and, for a labelled graph, NAME/labels.tsv.gz.
"""

import argparse
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.demo.block_model import Order, compute_stream_order
from ripplewalk.stream.evaluate.classify import SPLIT_COUNT, Labels, predict_labels
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.files.edges import read_edges
from ripplewalk.stream.files.labels import read_labels
from tests.support import engines

# The default settings were tuned on `TUNING_GRAPHS`, and only validated on `HELD_OUT_GRAPHS`.
TUNING_GRAPHS = "lastfm-asia", "blogcatalog", "wiki", "wikipedia-pos", "com-dblp"
HELD_OUT_GRAPHS = "cora", "ppi", "deezer-hu"
_LARGE_VERTEX_COUNT = (
    20_000  # above this vertex count, one split has the variance of five on a small graph
)

create_engine = partial(engines.create_test_engine, 12 << 30)


def read_history(directory: Path, directed: bool = False) -> History:
    graph = GraphSettings(directed=directed)
    batches = read_edges(directory / "edges.tsv.gz", InputSettings(), graph)
    return History.from_events((batch.events for batch in batches), directed)


@dataclass(frozen=True)
class LabelledGraph:
    history: History
    labels: Labels

    def get_edges(self, order: Order | None = None, seed: int = 0) -> np.ndarray:
        """Return the edges in file order or in `order`. A vertex's first label is its community."""
        edges, vertex_ids = self.history.events, self.history.vertex_ids
        if order:
            first_labels = dict(
                zip(self.labels.ids, self.labels.indicator_matrix.argmax(1), strict=True)
            )
            communities = np.array([first_labels.get(name, -1) for name in vertex_ids])
            edges = edges[
                compute_stream_order(edges["src"], edges["dst"], communities, order, seed)
            ]
        return edges

    def get_events(self, order: Order | None = None, seed: int = 0) -> Events:
        edges, vertex_ids = self.get_edges(order, seed), np.array(self.history.vertex_ids, object)
        src, dst = (vertex_ids[edges[column]].tolist() for column in ("src", "dst"))
        return Events.from_columns(src, dst, edges["weight"])

    def get_features(self, engine: BaseEngine, model: str, prefix: str = "") -> np.ndarray:
        """Return the vectors of the labelled vertices, with zeros for those not in `engine`."""
        rows = engine.ids.get_rows([prefix + name for name in self.labels.ids])
        return engine.view.get_embeddings(model, rows) * (rows >= 0)[:, None]


class Seeds(NamedTuple):
    small: range
    large: range

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> Seeds:
        return cls(range(1, args.seeds + 1), range(1, args.large_seeds + 1))

    def select_for_graph(self, graph: LabelledGraph) -> range:
        return self.large if len(graph.history.vertex_ids) > _LARGE_VERTEX_COUNT else self.small


def add_seed_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--large-seeds", type=int, default=1, help=f"above {_LARGE_VERTEX_COUNT:,} vertices"
    )


@cache
def read_labelled_graph(directory: Path) -> LabelledGraph:
    return LabelledGraph(
        read_history(directory), Labels.from_mapping(read_labels(directory / "labels.tsv.gz"))
    )


def count_predictions(
    vectors: np.ndarray,
    truth: np.ndarray,
    test_vectors: np.ndarray | None = None,
    splits: int = SPLIT_COUNT,
) -> np.ndarray:
    """Return each vertex's counts of correct and predicted labels, averaged over the splits."""
    counts, splits = np.zeros((len(truth), 2)), 1 if len(truth) > _LARGE_VERTEX_COUNT else splits
    for split in range(splits):
        test, predicted = predict_labels(vectors, truth, 0.5, split, test_vectors)
        counts[test] += np.c_[(predicted & truth[test]).sum(1), predicted.sum(1)] / splits
    return counts


def compute_micro_f1(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-2)
    return 100 * totals[..., 0] / totals[..., 1]


def choose_live_step(events: Events) -> int:
    return max(min(1000, len(events) // 100), 1)
