import pytest

from ripplewalk.engine.runtime import cgroups
from ripplewalk.engine.runtime.thread_pool import count_usable_cores

pytestmark = pytest.mark.fast

VERSION_1 = {
    "membership": "4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n2:cpuset:/other",
    "memory/memory.limit_in_bytes": "4096",
    "cpu/pod/app/cpu.cfs_quota_us": "-1",
    "cpu/pod/app/cpu.cfs_period_us": "100000",
    "cpu/pod/cpu.cfs_quota_us": "50000",
    "cpu/pod/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "membership": "0::/pod/app",
    "pod/app/memory.max": "max",
    "pod/memory.max": "4096",
    "pod/app/cpu.max": "max 100000",
    "pod/cpu.max": "50000 100000",
}


def mock_cgroup_files(directory, monkeypatch, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", directory)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", directory / "membership")


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/elsewhere", "memory.max": "4096"},
        {"membership": "5:cpu:/a\n4:memory:/a", "memory/a/memory.limit_in_bytes": "4096"},
    ],
)
def test_memory_limit_is_read_from_root_or_process_cgroup(tmp_path, monkeypatch, files):
    mock_cgroup_files(tmp_path, monkeypatch, files)
    assert cgroups.read_memory_limits() == [4096]


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_limits_are_read_from_ancestor_cgroups(tmp_path, monkeypatch, files):
    mock_cgroup_files(tmp_path, monkeypatch, files)
    assert (cgroups.read_memory_limits(), cgroups.read_cpu_limits(), count_usable_cores()) == (
        [4096],
        [0.5],
        1,
    )


def test_the_limit_of_an_unmounted_ancestor_is_read_from_memory_stat(tmp_path, monkeypatch):
    files = {
        "membership": "4:memory:/ecs/task/container",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/memory.stat": "rss 1\nhierarchical_memory_limit 4096\nhierarchical_memsw_limit 2",
    }
    mock_cgroup_files(tmp_path, monkeypatch, files)
    assert min(cgroups.read_memory_limits()) == 4096
