"""Time, peak memory and disk usage of the CLI commands, on a generated graph with three models.

    python -m benchmarks.store [--vertices 1000000] [--baseline CHECKOUT] [--folder DIR]

Training is shortened, which changes neither the memory usage nor the store's work. Restart time is
measured from process start until the state is open.
"""

import argparse
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.commands import (
    ROOT,
    SHORT_TRAINING_OPTIONS,
    ResourceUsage,
    add_baseline_option,
    get_checkouts,
    measure_command,
    measure_phases,
    open_work_directory,
    print_header,
    print_row,
    run_in_subprocess,
)
from benchmarks.generated import EDGES_PER_VERTEX, ensure_edge_file

WARM_UP_VERTEX_COUNT = 2000  # large enough to compile the warm-start kernels
_MEMORY_LIMIT = 8 << 30
_PHASE_END_MARKERS = {" opened ": "start", "reading: done": "read", "training: done": "train"}

Stages = Iterator[tuple[str, ResourceUsage]]


def measure_run(
    directory: Path, edges: Path, options: Sequence[str], checkout: Path = ROOT
) -> Stages:
    """Yield each phase's cost. The last row includes phases that `checkout` does not log."""
    arguments = "run", "--input", edges, "--set=log_level=debug", *options
    for name, cost in measure_phases(
        directory, *arguments, end_markers=_PHASE_END_MARKERS, checkout=checkout
    ):
        yield f"`run`: {'the rest, until stored' if name == 'exit' else name}", cost


def measure_restart(
    directory: Path, options: Sequence[str], checkout: Path = ROOT
) -> ResourceUsage:
    (empty := directory / "empty.tsv").touch()
    return dict(measure_run(directory, empty, options, checkout))["`run`: start"]


def measure_lifecycle(
    directory: Path,
    edges: Path,
    options: Sequence[str],
    formats: Sequence[str],
    checkout: Path = ROOT,
) -> Stages:
    """Create a state in `directory`, restart it, query it, and export it in each of `formats`."""
    yield from measure_run(directory, edges, options, checkout)
    yield "restart", measure_restart(directory, options, checkout)
    yield "`inspect`", measure_command(directory, "inspect", checkout=checkout)
    yield "`similar`", measure_command(directory, "similar", "0", checkout=checkout)
    for name in formats:
        arguments = "export", directory / name, "--format", name
        yield f"`export`, {name}", measure_command(directory, *arguments, checkout=checkout)


def print_stages(title: str, stages: Stages) -> dict[str, ResourceUsage]:
    print_header(title, "wall s", "CPU s", "peak MiB")
    costs = {}
    for name, cost in stages:
        print_row(
            name, f"{cost.wall_seconds:.1f}", f"{cost.cpu_seconds:.1f}", f"{cost.peak_mb:,.0f}"
        )
        costs[name] = cost
    return costs


def format_state_size(directory: Path) -> str:
    return f"{sum(path.stat().st_size for path in (directory / 'state').iterdir()) / 1e9:.2f} GB"


def _compact_state(directory: Path) -> None:
    from ripplewalk.engine.store.rocks import RocksStore

    with RocksStore.open_for_writing(directory / "state") as rocks:
        rocks.compact_files()


def _measure_snapshot_during_training(directory: Path) -> ResourceUsage:
    from ripplewalk.engine.pipeline.opening import open_pipeline
    from ripplewalk.engine.settings import EngineSettings
    from ripplewalk.engine.snapshot.schedule import SnapshotScheduler
    from ripplewalk.engine.snapshot.settings import SnapshotSettings
    from ripplewalk.engine.training.queue import create_work_items
    from ripplewalk.stream.support.gil import SWITCH_INTERVAL_SECONDS

    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    settings = SnapshotSettings(folder=directory / "snapshots")
    default_training = EngineSettings.model_validate(EngineSettings().model_dump())
    with (
        closing(open_pipeline(directory / "state", default_training, _MEMORY_LIMIT)) as pipeline,
        closing(SnapshotScheduler(pipeline.store, settings)) as schedule,
    ):
        pipeline.engine.enqueue_work(
            create_work_items(np.arange(pipeline.engine.ids.row_count), 1, 0)
        )
        start_time, start_cpu, future = (
            time.perf_counter(),
            time.process_time(),
            schedule.request_snapshot(),
        )
        while not future.done():
            schedule.start_snapshot_if_due()
            pipeline.engine.train_next_round()
        future.result()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return ResourceUsage(
            time.perf_counter() - start_time, time.process_time() - start_cpu, peak
        )


def _measure_stages(edges: Path, formats: list[str], checkout: Path, sizes: list[str]) -> Stages:
    with tempfile.TemporaryDirectory(dir=edges.parent) as temporary_directory:
        directory = Path(temporary_directory)
        yield from measure_lifecycle(directory, edges, SHORT_TRAINING_OPTIONS, formats, checkout)
        sizes.append(f"{format_state_size(directory)} on disk")
        for name in formats:
            shutil.rmtree(directory / name)
        yield (
            "`backup`",
            measure_command(directory, "backup", directory / "backup", checkout=checkout),
        )
        if checkout == ROOT:  # these stages have no CLI command, and a baseline's modules differ
            run_in_subprocess(_compact_state, directory)
            sizes.append(f"{format_state_size(directory)} once compacted")
            yield "restart, once compacted", measure_restart(directory, SHORT_TRAINING_OPTIONS)
            yield (
                "snapshot while training",
                run_in_subprocess(_measure_snapshot_during_training, directory),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=100_000)
    parser.add_argument("--formats", nargs="*", default=["npy", "parquet"])
    parser.add_argument("--folder", type=Path, help="directory that caches the generated graph")
    add_baseline_option(parser)
    args = parser.parse_args()
    with open_work_directory(args.folder) as directory:
        small, edges = (
            run_in_subprocess(ensure_edge_file, size, directory)
            for size in (WARM_UP_VERTEX_COUNT, args.vertices)
        )
        for name, checkout in get_checkouts(args.baseline).items():
            with open_work_directory(None) as temporary_directory:
                list(
                    measure_lifecycle(
                        temporary_directory, small, SHORT_TRAINING_OPTIONS, [], checkout
                    )
                )
            sizes: list[str] = []
            title = (
                f"{name}, {args.vertices:,} vertices, {args.vertices * EDGES_PER_VERTEX:,} edges"
            )
            print_stages(title, _measure_stages(edges, args.formats, checkout, sizes))
            print(f"\nThe state takes {', and '.join(sizes)}.")


if __name__ == "__main__":
    main()
