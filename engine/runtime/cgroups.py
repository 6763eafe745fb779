"""Reads this process's memory and CPU limits from cgroups v1 or v2."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def read_memory_limits() -> list[int]:
    limits = [
        limit for (limit,) in _read_integers("memory", ["memory.limit_in_bytes"], "memory.max")
    ]
    # In version 1, only memory.stat has the limit of an ancestor that is not mounted (Fargate).
    for text in _read_files("memory", ["memory.stat"], "memory.stat"):
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", text, re.MULTILINE))
    return limits


def read_cpu_limits() -> list[float]:
    quotas = _read_integers("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    return [quota / period for quota, period in quotas if quota > 0]


def _read_integers(controller: str, version_1: list[str], version_2: str) -> Iterator[list[int]]:
    for text in _read_files(controller, version_1, version_2):
        with suppress(ValueError):  # the value "max" means that there is no limit
            yield [int(token) for token in text.split()]


def _read_files(controller: str, version_1: list[str], version_2: str) -> Iterator[str]:
    """Yield the joined text of the named files, for this process's cgroup and each ancestor."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_path, file_names = (
                Path(group.lstrip("/")),
                version_1 if controllers else [version_2],
            )
            root = ROOT / controller if controllers else ROOT
            for directory in (group_path, *group_path.parents):
                with suppress(OSError):
                    yield "\n".join((root / directory / name).read_text() for name in file_names)
