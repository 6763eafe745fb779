"""One model's vectors, loaded from a state, a new training run or an external file."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.graph.relations import merge_relations
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.ranker.query import RankerView, select_ranking_model
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.vectors.scoring import LinkFactors, LinkScorer, compute_cosine_factors
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.support.terminal import format_count, show_progress

log = logging.getLogger(__name__)


class RankerBinding(NamedTuple):
    """The ranker that uses a model's vectors."""

    view: RankerView
    rows: np.ndarray  # the ranker's row for each id, ascending
    is_trained: np.ndarray  # bool mask with one entry per id


@dataclass(frozen=True)
class Embedding:
    name: str
    ids: list[str]
    vectors: np.ndarray
    # Returns the link scorer's factors for every id. If None, links are scored by cosine.
    factors: Callable[[], LinkFactors] | None = None
    is_external: bool = False  # loaded from --vectors, so possibly trained on the test links
    ranking: RankerBinding | None = None

    def find_rows(self, ids: list[str]) -> np.ndarray:
        """Return the row of each id in `vectors`, or -1 if it has no vector."""
        rows = dict(zip(self.ids, count()))
        return np.fromiter(map(rows.get, ids, repeat(-1)), np.int64, len(ids))

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of `rows`, with zeros for -1, so all systems share one test set."""
        return _gather_rows(self.vectors, rows)

    def get_link_factors(self, rows: np.ndarray) -> LinkFactors:
        if self.factors is None:
            return compute_cosine_factors(self.get_vectors(rows))
        left, right = self.factors()
        return _gather_rows(left, rows), _gather_rows(right, rows)


def get_engine_embeddings(engine: Engine) -> Iterator[Embedding]:
    view = engine.view
    rows = np.flatnonzero(view.ids.generations[: view.ids.row_count])
    ids = [vertex_id or "" for vertex_id in view.ids.vertex_ids[rows]]
    for model in view.widths:
        factors = partial(view.scorer.compute_factors, view, model, rows)
        ranking = None
        if model == engine.ranker.model:
            ranking = RankerBinding(engine.ranker.view, rows, view.trained_at[rows] > 0)
        yield Embedding(model, ids, view.get_embeddings(model, rows), factors, ranking=ranking)


def load_state_embeddings(reader: StateReader) -> Iterator[Embedding]:
    """Yield the stored vectors of each model, as `export` would write them."""
    if pending := reader.count_pending_vertices():
        vertices = format_count(pending, "vertex", "vertices")
        log.warning("the stored vectors of %s have pending training", vertices)
    for model in reader.widths:
        (ids, vectors, trained), ranking = reader.read_embeddings(model), None
        if model == select_ranking_model(reader.widths):
            ranking = RankerBinding(
                load_ranker(reader).view, np.flatnonzero(reader.generations), trained
            )
        yield Embedding(
            model, ids, vectors, partial(_load_link_factors, reader, model), ranking=ranking
        )


def _load_link_factors(reader: StateReader, model: str) -> LinkFactors:
    scorer = LinkScorer.from_settings(reader.settings)
    chunk_factors = (
        scorer.compute_factors(chunk, model, np.arange(len(rows)))
        for rows, chunk in reader.read_vector_chunks()
    )
    left, right = map(np.concatenate, zip(*chunk_factors, strict=True))
    return left, right


def train_embeddings(
    history: History, settings: EngineSettings, memory_limit: int, ignore_order: bool = False
) -> Iterator[Embedding]:
    """Train in memory on `history` as a backlog. With `ignore_order`, the ranker sees the edges
    in random order, for splits whose test links are not later than the training events."""
    with closing(Engine(settings, memory_limit)) as engine:
        for events in history.iterate_batches():
            engine.apply_events(events)
        with show_progress("training", "vertices") as report:
            Pipeline(engine, Store(engine)).train_pending_vertices(report)
        if ignore_order:
            edges = merge_relations(engine.view.get_edges_in_range(0, engine.ids.row_count))
            edges["time"] = np.random.default_rng(settings.seed).random(len(edges))
            engine.ranker.retrain_from_edges(
                lambda: [edges], len(edges), engine.ids.row_count, engine.is_linked
            )
        yield from get_engine_embeddings(engine)


def _gather_rows(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    result = np.zeros((len(rows), matrix.shape[1]), np.float32)
    result[rows >= 0] = matrix[rows[rows >= 0]]
    return result
