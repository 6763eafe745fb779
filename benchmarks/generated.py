"""Large synthetic graphs: power-law degrees, 20 communities and 50% inter-community edges."""

from pathlib import Path

import numpy as np

from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model

EDGES_PER_VERTEX = 10
_COMMUNITIES, _MIXING, _SAMPLE_SIZE = 20, 0.5, 10_000


def generate_graph(vertex_count: int) -> BlockGraph:
    edge_count = vertex_count * EDGES_PER_VERTEX
    return generate_block_model(
        vertex_count, edge_count, _COMMUNITIES, mixing=_MIXING, exponent=2.8
    )


def sample_labels(vertex_count: int) -> dict[str, list[str]]:
    """Return the communities of a vertex sample. The generator assigns them round-robin."""
    sample = np.random.default_rng(0).choice(
        vertex_count, min(_SAMPLE_SIZE, vertex_count), replace=False
    )
    return {str(vertex): [str(vertex % _COMMUNITIES)] for vertex in sample}


def ensure_edge_file(vertex_count: int, directory: Path) -> Path:
    """Write the graph to `directory` unless the file exists, and return its path."""
    if not (path := directory / f"{vertex_count}.tsv").exists():
        generate_graph(vertex_count).write_tsv(partial_path := directory / "partial.tsv")
        partial_path.rename(path)
    return path
