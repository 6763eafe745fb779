"""DeepWalk and LINE graph embeddings that are updated from a stream of edges.

`embed_graph` returns the vectors of a graph, `Embedder` updates them as edges arrive, `Client`
queries a daemon, and `load_snapshot` reads an export.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ripplewalk.engine.errors import RipplewalkError as RipplewalkError
    from ripplewalk.engine.errors import UsageError as UsageError
    from ripplewalk.stream.api.client import Client as Client
    from ripplewalk.stream.api.embed import embed_graph as embed_graph
    from ripplewalk.stream.api.embedder import Embedder as Embedder
    from ripplewalk.stream.api.embeddings import Embeddings as Embeddings
    from ripplewalk.stream.api.queries import ScoredVertex as ScoredVertex
    from ripplewalk.stream.api.snapshots import load_snapshot as load_snapshot
    from ripplewalk.stream.query.errors import UnknownVertexError as UnknownVertexError
    from ripplewalk.stream.query.errors import UnsupportedQueryError as UnsupportedQueryError
    from ripplewalk.stream.query.errors import UntrainedVertexError as UntrainedVertexError

    __version__: str
else:
    # Each name is imported at its first use, because loading Numba takes most of a second.
    _MODULE_BY_NAME = {
        "Client": "stream.api.client",
        "Embedder": "stream.api.embedder",
        "Embeddings": "stream.api.embeddings",
        "RipplewalkError": "engine.errors",
        "ScoredVertex": "stream.api.queries",
        "UnknownVertexError": "stream.query.errors",
        "UnsupportedQueryError": "stream.query.errors",
        "UntrainedVertexError": "stream.query.errors",
        "UsageError": "engine.errors",
        "embed_graph": "stream.api.embed",
        "load_snapshot": "stream.api.snapshots",
    }
    __all__ = list(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
