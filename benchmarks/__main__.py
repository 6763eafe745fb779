"""Run all speed and memory benchmarks sequentially. This takes about an hour on two cores.

    python -m benchmarks DATA [--baseline CHECKOUT] [--chart FILE] [--only PART ...]

Run `make peers` first. Each part is also a separate command with more options.
The machine must be otherwise idle.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.commands import add_baseline_option


def build_part_commands(
    data: Path, speed_arguments: list[str], baseline: list[str]
) -> dict[str, list[object]]:
    stream_edges, web_edges = (
        data / name / "edges.tsv.gz" for name in ("sx-mathoverflow", "cnr-2000")
    )
    million = "--vertices=1000000"
    return {
        "speed": ["speed", data, *speed_arguments, *baseline],
        "million": ["million", *baseline],
        "kernels": ["kernels"],
        "latency": ["latency", "--edges", stream_edges],
        "consuming": ["consuming"],
        "reading": ["reading"],
        "inputs": ["inputs"],
        "store": ["store", million, *baseline],
        "scale": ["scale"],
        "queries": ["queries", million, "--models", "deepwalk", "line"],
        "recommend_scale": ["recommend_scale", million],
        "shards_memory": ["shards", data, "memory"],
        "shards_speed": ["shards", data, "speed"],
        "wide": ["wide", "--files", web_edges, stream_edges],
        "overload": ["soak", "--minutes=3", "--windows=12", "--rate=60000", "--expire=3"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=build_part_commands(Path(), [], []))
    parser.add_argument("--chart")
    add_baseline_option(parser)
    args = parser.parse_args()
    speed_arguments = ["--peers", f"--chart={args.chart}"] if args.chart else ["--peers"]
    commands = build_part_commands(
        args.data, speed_arguments, [f"--baseline={args.baseline}"] if args.baseline else []
    )
    start_time, failed = time.monotonic(), []
    for name in args.only or commands:
        module, *arguments = map(str, commands[name])
        print(f"\n== {name}, at {(time.monotonic() - start_time) / 60:.1f} minutes", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{module}", *arguments]):
            failed.append(name)
    print(f"\n== done, at {(time.monotonic() - start_time) / 60:.1f} minutes")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
