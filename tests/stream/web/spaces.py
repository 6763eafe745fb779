"""A mutable fake VectorView, and helpers that run a real HTTP server for any space."""

from contextlib import contextmanager

import httpx
import numpy as np
from prometheus_client import CollectorRegistry

from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.vectors.scoring import LinkScorer
from ripplewalk.engine.vectors.views import compute_dot_products
from ripplewalk.stream.query.space import ServerStatistics
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings


class FakeVectorView:
    """A VectorView with one model, m. Row r is in cluster r % clusters."""

    scorer = LinkScorer(False, frozenset(), "m")

    def __init__(self, count, width=32, clusters=5, spread=0.5):
        self.rng = np.random.default_rng(0)
        self.centres = self.rng.normal(size=(clusters, width))
        self.spread = spread
        self.ids, self.widths = self, {"m": width}
        self.vertex_ids, self.row_count = VertexIdArray(50_000), 0
        self.matrix = np.zeros((50_000, width), np.float32)
        self.generations, self.changed = np.zeros((2, 50_000), np.int64)
        self.trained_at = np.zeros(50_000)
        self.clock = 0
        self.add_vertices(count)

    def add_vertices(self, count):
        rows = np.arange(self.row_count, self.row_count + count)
        names = [f"{'item' if row % 2 else 'user'}:{row}" for row in rows]
        self.vertex_ids.assign_ids(rows, names)
        self.generations[rows] = self.generations.max() + 1 + np.arange(count)
        self.row_count += count
        self.move_to_clusters(rows, rows % len(self.centres))

    def move_to_clusters(self, rows, clusters):
        noise = self.rng.normal(0, self.spread, (len(rows), self.widths["m"]))
        self.matrix[rows] = self.centres[clusters] + noise
        self.trained_at[rows] = 1e9
        self.changed[rows] = self.clock + 1
        self.clock += 1

    def reassign_row(self, row, name):
        """Reassign `row` to the vertex `name`, or free it if `name` is None."""
        self.vertex_ids.assign_ids(np.array([row]), [name])
        self.generations[row] = 0 if name is None else self.generations.max() + 1

    def get_rows(self, ids):
        names = list(self.vertex_ids)
        return np.array([names.index(id) if id in names else -1 for id in ids])

    def get_embeddings(self, model, rows):
        return self.matrix[rows]

    compute_dot_products = compute_dot_products

    def is_isolated(self, rows):
        return np.zeros(len(rows), bool)

    def get_changed_rows(self, mark):
        clock = self.clock
        return np.flatnonzero(self.changed > mark), clock


def create_backend(
    served,
    *,
    registry=None,
    problems=list,
    figures=ServerStatistics,
    space=None,
    surprises=None,
    snapshot=None,
):
    get_space = space or (lambda: served)
    return Backend(
        registry or CollectorRegistry(), problems, figures, get_space, surprises, snapshot
    )


@contextmanager
def run_server(backend, port=0, **settings):
    """Start a real server, by default on a free port, and yield an HTTP client for it."""
    with (
        WebServer(HttpSettings(port=port, **settings), backend) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=120
        ) as client,
    ):
        yield client


def find_exact_nearest(matrix, query, rows, k):
    cosines = matrix[rows] @ query / np.linalg.norm(matrix[rows], axis=1)
    return np.asarray(rows)[np.argsort(-cosines)[:k]].tolist()
