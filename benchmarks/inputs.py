"""Edges per second for each input type of the Python API, from the object to validated events.

    python -m benchmarks.inputs [--edges N] [--object-edges N]

Rates use CPU time. Each case also runs at 1% of the size, to show how it scales. A CSV file of
the same edges is the baseline. Inputs with Python objects for each edge stop at --object-edges.
The add_edges cases also build the graph, in memory, and read a file twice: first to validate it.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from scipy import sparse

from benchmarks.reading import measure_rate, read_file
from ripplewalk import Embedder
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.tables.inputs import read_edge_input

Case = tuple[str, Callable[[], int]]


def generate_table(edge_count: int) -> pa.Table:
    rng = np.random.default_rng(0)
    src, dst = rng.integers(0, max(edge_count // 10, 2), (2, edge_count))
    return pa.table({"src": src, "dst": dst, "weight": rng.integers(1, 100, edge_count) / 4})


def convert_ids_to_text(table: pa.Table) -> pa.Table:
    src, dst = (
        pc.binary_join_element_wise("u", table[name].cast(pa.string()), "")
        for name in ("src", "dst")
    )
    return pa.table({"src": src, "dst": dst, "weight": table["weight"]})


def read_object(edges: object) -> int:
    batches = read_edge_input(edges, InputSettings(), GraphSettings()).batches
    return sum(len(batch.events) for batch in batches)


def add_edges(edges: object, edge_count: int) -> int:
    with Embedder(models=["line1"], dimensions=8) as embedder:
        embedder.add_edges(edges)
    return edge_count


def generate_cases(edge_count: int, max_object_edges: int, directory: Path) -> Iterator[Case]:
    table = generate_table(edge_count)
    for id_type, edges in (("integer", table), ("text", convert_ids_to_text(table))):
        path = directory / f"{id_type}.csv"
        csv.write_csv(edges, path, csv.WriteOptions(quoting_style="none"))
        yield f"CSV file, {id_type} ids", partial(read_file, path)
        yield f"pandas, {id_type} ids", partial(read_object, edges.to_pandas())
        yield f"Polars, {id_type} ids", partial(read_object, pl.from_arrow(edges))
        yield f"Arrow, {id_type} ids", partial(read_object, edges)
        yield f"add_edges, CSV, {id_type}", partial(add_edges, path, edge_count)
        yield f"add_edges, pandas, {id_type}", partial(add_edges, edges.to_pandas(), edge_count)
    yield (
        "pandas, categorical ids",
        partial(read_object, edges.to_pandas(strings_to_categorical=True)),
    )
    src, dst, weights = (column.to_numpy() for column in table.columns)
    yield "NumPy pairs", partial(read_object, np.column_stack([src, dst]))
    shape = (max(src.max(), dst.max()) + 1,) * 2
    yield "SciPy matrix", partial(read_object, sparse.csr_array((weights, (src, dst)), shape))
    columns = table[:max_object_edges].to_pydict()
    rows = list(zip(*columns.values(), strict=True))
    yield "tuples", partial(read_object, rows)
    yield "dicts", partial(read_object, table[:max_object_edges].to_pylist())
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(rows)
    yield "networkx graph", partial(read_object, graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--object-edges", type=int, default=1_000_000)
    args = parser.parse_args()
    edge_counts = (args.edges // 100, args.edges)
    rates: dict[str, list[float]] = {}
    add_edges(generate_table(10_000), 0)  # loads the kernels
    with tempfile.TemporaryDirectory() as directory:
        for edge_count in edge_counts:
            for name, run in generate_cases(edge_count, args.object_edges, Path(directory)):
                rates.setdefault(name, []).append(measure_rate(run))
    print(f"{'million edges a second':28}{edge_counts[0]:>12,}{edge_counts[1]:>12,}")
    for name, (small_rate, large_rate) in rates.items():
        print(f"{name:28}{small_rate / 1e6:12.2f}{large_rate / 1e6:12.2f}")


if __name__ == "__main__":
    main()
