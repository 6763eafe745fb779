"""`embed_graph`: one call from edges to vectors."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.model_specs import COMBINED, SPECS
from ripplewalk.stream.api.embeddings import (
    Embeddings,
    IdType,
    convert_ids,
    map_ids,
    validate_id_type,
)
from ripplewalk.stream.api.session import WritableSession
from ripplewalk.stream.api.worker import SerialExecutor
from ripplewalk.stream.config.loader import build_settings
from ripplewalk.stream.support.terminal import format_count


def embed_graph(
    edges: object,
    model: str = "deepwalk",
    *,
    columns: str | None = None,
    id_type: IdType | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Embeddings:
    """Train `model` on `edges` in memory, and return a vector for each vertex.

    `edges` is a pandas or Polars frame, an Arrow table, a networkx graph, a SciPy sparse matrix,
    a NumPy array of pairs, an iterable of (src, dst, weight, time) tuples whose last two elements
    are optional, or a file's path. Columns are found by name, or else `columns` gives each one's
    role in order, as in "src,-,dst". `model` is deepwalk, line, line1, line2 or line_joint.
    `config` is a settings file, and other keyword arguments override it, with a dict for a section.

    Ids have the input's type unless `id_type` is str or int. A text file's ids are strings. A
    graph or a matrix keeps its vertex order, and its isolated vertices get zero vectors.

    >>> embeddings = ripplewalk.embed_graph([(1, 2), (2, 3), (3, 1)], dimensions=16)
    >>> embeddings.ids, embeddings.vectors.shape
    ([1, 2, 3], (3, 16))
    >>> table = {"buyer": ["ann", "bob"], "product": ["tea", "tea"]}
    >>> mapping = {"src": "buyer", "dst": "product", "dst_prefix": "item:"}
    >>> ripplewalk.embed_graph(table, model="line2", input=mapping).ids
    ['ann', 'item:tea', 'bob']
    """
    if model not in (models := [*SPECS, *COMBINED]):
        raise UsageError(f"unknown model {model!r}; available models: {', '.join(models)}")
    if unsupported := settings.keys() & {"models", "state"}:
        raise UsageError(
            f"embed_graph trains one model in memory: for {min(unsupported)}, use Embedder"
        )
    id_type = id_type and validate_id_type(id_type)
    overrides = settings | {"models": list(COMBINED.get(model, [model]))}
    resolved_settings = build_settings(None if config is None else Path(config), overrides)
    edges = list(edges) if isinstance(edges, Iterator) else edges  # on the caller's thread
    if isinstance(edges, str | PathLike) and (path := Path(edges)).suffix == ".parquet":
        # A table keeps its id type. For an unreadable file, the file reader reports the cause.
        with suppress(pa.ArrowException, OSError), pa.OSFile(str(path)) as file:
            edges = pq.ParquetFile(file, page_checksum_verification=True).read()

    with closing(SerialExecutor()) as executor:
        session = executor.run_task(
            lambda _: WritableSession(resolved_settings, None, trains_ranker=False), "opening"
        )
        try:
            change = executor.run_task(
                lambda task: session.validate_edges(edges, columns, None, task), "validating"
            )
            executor.run_task(change.apply, "applying", " edges")
            executor.run_task(session.train_pending, "training", " vertices")
            embeddings = session.read_embeddings(None, model)
        finally:
            executor.submit_cleanup(session.close)

    table = change.table
    embeddings = _align_vertices(embeddings, (table and table.vertex_ids) or embeddings.ids)
    if embeddings.isolated:
        vertices = format_count(len(embeddings.isolated), "isolated vertex", "isolated vertices")
        warnings.warn(f"the result has zero vectors for {vertices}: see .isolated", stacklevel=2)
    if table and not id_type:
        return map_ids(embeddings, lambda ids: _to_list(table.restore_ids(ids)))
    return map_ids(embeddings, lambda ids: convert_ids(ids, id_type or str))


def _align_vertices(embeddings: Embeddings, ids: list[str]) -> Embeddings:
    """Return the vectors of `ids`, with zeros for each that is absent or has only a self-loop."""
    if not embeddings.isolated and ids == embeddings.ids:
        return embeddings
    connected_ids = set(embeddings.ids) - set(embeddings.isolated)
    vectors = np.zeros((len(ids), embeddings.vectors.shape[1]), np.float32)
    indices = [index for index, vertex_id in enumerate(ids) if vertex_id in connected_ids]
    vectors[indices] = embeddings[[ids[index] for index in indices]]
    isolated_ids = [vertex_id for vertex_id in ids if vertex_id not in connected_ids]
    return replace(embeddings, ids=ids, vectors=vectors, isolated=isolated_ids, untrained=[])


def _to_list(ids: Sequence[Any] | np.ndarray) -> list[Any]:
    return ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
