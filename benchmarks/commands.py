"""Measure the resource usage of `ripplewalk` subprocesses. Also defines shared options."""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
SHORT_TRAINING_OPTIONS = "--set=deepwalk.walks=1", "--set=line.samples=20"


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float


def build_environment(checkout: Path) -> dict[str, str]:
    """Return an environment in which `checkout` takes precedence over the installed package."""
    paths = [str(checkout / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def measure_phases(
    directory: Path, *arguments: object, end_markers: Mapping[str, str], checkout: Path = ROOT
) -> Iterator[tuple[str, ResourceUsage]]:
    """Run the `ripplewalk` of `checkout` on the state in `directory`. Paths must be absolute.

    `end_markers` maps a log substring to the phase that it ends. The last phase is "exit".
    A phase's peak memory is the peak of the process up to the end of that phase.
    """
    # Version 0.2.0 has the top-level packages `engine` and `stream`.
    package = "ripplewalk" if (checkout / "src/ripplewalk").is_dir() else "stream"
    command = [
        sys.executable,
        "-m",
        package,
        *map(str, arguments),
        f"--state={directory / 'state'}",
    ]
    start_time, start_cpu, lines = time.perf_counter(), 0.0, []
    with subprocess.Popen(
        command,
        cwd=checkout,
        env=build_environment(checkout),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            for name in (name for marker, name in end_markers.items() if marker in line):
                now, cpu = time.perf_counter(), sum(psutil.Process(process.pid).cpu_times()[:2])
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                yield (
                    name,
                    ResourceUsage(
                        now - start_time, cpu - start_cpu, float(peak[1] if peak else "nan") / 1024
                    ),
                )
                start_time, start_cpu = now, cpu
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit("".join(lines))
    cpu = usage.ru_utime + usage.ru_stime
    yield (
        "exit",
        ResourceUsage(time.perf_counter() - start_time, cpu - start_cpu, usage.ru_maxrss / 1024),
    )


def measure_command(directory: Path, *arguments: object, checkout: Path = ROOT) -> ResourceUsage:
    return dict(measure_phases(directory, *arguments, end_markers={}, checkout=checkout))["exit"]


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` in a subprocess. A child inherits its parent's peak memory, so a process
    that measures its children must not allocate much itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    def parse_checkout(text: str) -> Path:
        if not Path(text, "benchmarks", "worker.py").is_file():
            raise argparse.ArgumentTypeError(
                f"{text} is not a checkout of ripplewalk 0.2.0 or later"
            )
        return Path(text).resolve()

    parser.add_argument(
        "--baseline", type=parse_checkout, help="a checkout of the version to compare with"
    )


def get_checkouts(baseline: Path | None) -> dict[str, Path]:
    return {"ripplewalk": ROOT} | ({"baseline": baseline} if baseline else {})


@contextmanager
def open_work_directory(directory: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        (path := (directory or Path(temporary_directory)).resolve()).mkdir(
            parents=True, exist_ok=True
        )
        yield path


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def get_peers_python() -> str:
    """Return the interpreter of the environment that `make peers` creates."""
    if not (python := ROOT / ".peers/bin/python").exists():
        raise SystemExit(f"{python} does not exist: run `make peers`")
    return str(python)
