"""Run only `deepwalk` through the CLI, on generated graphs of 1M and 10M vertices.

    python -m benchmarks.scale [--vertices N ...] [--walks N] [--folder DIR [--generate-only]]

Each graph has ten edges per vertex, and is read, trained, stored, restarted, queried and exported.
Training uses every core, and its time includes the checkpoints written during training.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import open_work_directory, run_in_subprocess
from benchmarks.generated import EDGES_PER_VERTEX, ensure_edge_file, sample_labels
from benchmarks.store import (
    WARM_UP_VERTEX_COUNT,
    format_state_size,
    measure_lifecycle,
    print_stages,
)


def score_export(export_directory: Path, vertex_count: int) -> float:
    """Return the Micro-F1 of the exported vectors on the communities of a vertex sample."""
    from benchmarks.graphs import compute_micro_f1, count_predictions
    from ripplewalk.stream.evaluate.classify import Labels

    labels = Labels.from_mapping(sample_labels(vertex_count))
    row_by_vertex = np.argsort(
        np.array(json.loads((export_directory / "ids.json").read_bytes()), np.int64)
    )
    vectors = np.load(export_directory / "deepwalk.npy", mmap_mode="r")[
        row_by_vertex[list(map(int, labels.ids))]
    ]
    return float(compute_micro_f1(count_predictions(vectors, labels.indicator_matrix)))


def print_report(files: dict[int, Path], options: list[str]) -> None:
    speeds = []
    for vertex_count, edges in files.items():
        with tempfile.TemporaryDirectory(dir=edges.parent) as temporary_directory:
            directory, title = (
                Path(temporary_directory),
                f"{vertex_count:,} vertices, {vertex_count * EDGES_PER_VERTEX:,} edges",
            )
            costs = print_stages(title, measure_lifecycle(directory, edges, options, ["npy"]))
            speeds.append(vertex_count / costs["`run`: train"].cpu_seconds)
            print(
                f"\nTraining: {speeds[-1]:,.0f} vertices a CPU second, "
                f"{speeds[-1] / speeds[0]:.2f} of the first graph's. "
                f"State: {format_state_size(directory)}. "
                "Micro-F1: "
                f"{run_in_subprocess(score_export, directory / 'npy', vertex_count):.1f}.",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--walks", type=int, help="deepwalk.walks")
    parser.add_argument("--folder", type=Path, help="directory that caches the generated graphs")
    parser.add_argument("--generate-only", action="store_true")
    args = parser.parse_args()
    options = ["--set=models=[deepwalk]"]
    options += [f"--set=deepwalk.walks={args.walks}"] if args.walks else []
    with (
        open_work_directory(args.folder) as directory,
        open_work_directory(None) as temporary_directory,
    ):
        files = {
            graph_size: run_in_subprocess(ensure_edge_file, graph_size, directory)
            for graph_size in args.vertices
        }
        if not args.generate_only:
            list(
                measure_lifecycle(
                    temporary_directory,
                    ensure_edge_file(WARM_UP_VERTEX_COUNT, temporary_directory),
                    options,
                    [],
                )
            )
            print_report(files, options)


if __name__ == "__main__":
    main()
