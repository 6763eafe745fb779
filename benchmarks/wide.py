"""Time the commands and model options on pathological graphs, at two sizes that differ by 10x.

    python -m benchmarks.wide [--size 1000000] [--files EDGES ...]

Training is limited to one walk per vertex, so that other costs dominate. Times include start-up.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.commands import SHORT_TRAINING_OPTIONS, ResourceUsage, measure_command
from ripplewalk.engine.snapshot.formats import WRITERS
from ripplewalk.stream.demo.block_model import generate_block_model

_OPTIONS = (
    "deepwalk.objective=hierarchical",
    "deepwalk.self_avoiding=true",
    "deepwalk.q=0.5",
    "line.importance=pagerank",
    "line.expand_below=10",
    "models=[line_joint]",
    "graph.directed=true",
)


def generate_power_law_edges(edge_count: int, prefix: str = "") -> Iterable[tuple[str, str]]:
    events = generate_block_model(edge_count // 10, edge_count, exponent=2.5).to_events(prefix)
    return zip(events.src, events.dst, strict=True)


SHAPES: dict[str, Callable[[int], Iterable[tuple[str, str]]]] = {
    "power law": generate_power_law_edges,
    "one hub": lambda edges: (("0", str(leaf + 1)) for leaf in range(edges)),
    "one edge repeated": lambda edges: [("0", "1")] * edges,
    "ids of 1,000 bytes": lambda edges: generate_power_law_edges(edges // 10, "x" * 1000),
}


def measure_costs(
    pairs: Iterable[tuple[str, str]] | Path, include_all_commands: bool
) -> dict[str, ResourceUsage]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, edges = (
            Path(temporary_directory),
            pairs if isinstance(pairs, Path) else Path(temporary_directory, "e.tsv"),
        )
        if not isinstance(pairs, Path):
            with edges.open("w") as file:
                file.writelines(f"{src}\t{dst}\n" for src, dst in pairs)
        run = ["run", "--input", edges, *SHORT_TRAINING_OPTIONS]
        calls: dict[str, list] = {"run": run, "inspect": ["inspect"]}
        for name in WRITERS if include_all_commands else ["npy"]:
            calls[f"export {name}"] = ["export", directory / name, "--format", name]
        if include_all_commands:
            calls["similar"] = ["similar", "0"]
            calls |= {name: [name, directory / name] for name in ("backup", "rebuild")}
        results = {name: measure_command(directory, *call) for name, call in calls.items()}
        for index, option in enumerate(_OPTIONS if include_all_commands else ()):
            (option_directory := directory / str(index)).mkdir()
            results[option] = measure_command(option_directory, *run, f"--set={option}")
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000, help="number of edges")
    parser.add_argument("--files", type=Path, nargs="*", default=[], help="additional edge files")
    args = parser.parse_args()
    measure_costs(
        generate_power_law_edges(10_000), include_all_commands=True
    )  # this warm-up run compiles every kernel
    for shape, pairs in SHAPES.items():
        small, large = (
            measure_costs(pairs(args.size // divisor), shape == "power law") for divisor in (10, 1)
        )
        for name, cost in large.items():
            print(
                f"{shape:20}{name:33}{cost.wall_seconds:6.1f} s "
                f"({cost.wall_seconds / small[name].wall_seconds:4.1f}x)"
                f"{cost.peak_mb:7.0f} MB ({cost.peak_mb / small[name].peak_mb:4.1f}x)",
                flush=True,
            )
    for path in args.files:
        for name, cost in measure_costs(path.resolve(), include_all_commands=False).items():
            print(
                f"{path.parent.name:20}{name:33}{cost.wall_seconds:6.1f} s{cost.peak_mb:15.0f} MB"
            )


if __name__ == "__main__":
    main()
