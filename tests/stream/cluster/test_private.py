import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import Ripplewalk, wait_until
from tests.support.ray_cluster import CACHE_HOME, NETWORK_NAMESPACE_PREFIX, find_actor_processes

EDGES = "".join(f"{vertex} {vertex // 2}\n" for vertex in range(1, 200))


def read_network_counters(process):
    """Return the IP and UDP counters of the network namespace of `process`."""
    lines = [
        line.split() for line in Path(f"/proc/{process.pid}/net/snmp").read_text().splitlines()
    ]
    pairs = zip(lines[::2], lines[1::2], strict=True)
    return {
        names[0] + name: int(value)
        for names, values in pairs
        for name, value in zip(names[1:], values[1:], strict=True)
    }


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.needs("unshare", "ip")
def test_private_cluster_uses_only_loopback_and_exits_with_coordinator(tmp_path):
    if subprocess.run([*NETWORK_NAMESPACE_PREFIX, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot create a network namespace")
    (home := tmp_path / "home").mkdir()
    command = Ripplewalk(tmp_path, [*NETWORK_NAMESPACE_PREFIX, sys.executable, "-m", "ripplewalk"])
    command.settings |= {"cluster.shards": 2, "dimensions": 16}
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = {
            "HOME": str(home),
            "XDG_CACHE_HOME": CACHE_HOME,
            "TMPDIR": temporary_directory,
            "RAY_ADDRESS": "auto",  # the run must ignore the user's Ray cluster address
            "RAY_AUTH_MODE": "disabled",
        }
        run = command.start("run", "--input", "-", env=environment, stdin=subprocess.PIPE)
        try:
            run.wait_until(lambda: "opened" in run.log, "the shards to load")
            coordinator = psutil.Process(run.popen.pid)
            processes, actors = (
                coordinator.children(recursive=True),
                find_actor_processes(coordinator),
            )
            assert len(actors) == 2
            sent = read_network_counters(coordinator)
            assert sent["Ip:OutNoRoutes"] == sent["Udp:OutDatagrams"] == 0 < sent["Ip:OutRequests"]
            # An actor's process title overwrites its environment, so read the node's environment.
            node = actors[0].parent().environ()
            assert node["RAY_AUTH_MODE"] == "token" and len(node["RAY_AUTH_TOKEN"]) >= 32
            tables = [Path(f"/proc/{coordinator.pid}/net/{name}") for name in ("tcp", "tcp6")]
            sockets = [
                line.split() for table in tables for line in table.read_text().splitlines()[1:]
            ]
            listening = {fields[1].split(":")[0] for fields in sockets if fields[3] == "0A"}
            assert listening and all(address.endswith("0100007F") for address in listening)
        finally:
            command.close()
            run.popen.stdin.close()
        wait_until(lambda: all(map(has_exited, processes)), "the cluster to end", 30)
        assert not [*home.iterdir(), *Path(temporary_directory).iterdir()]


def test_ray_extra_is_required_only_for_multiple_shards(tmp_path):
    without_ray = (
        "import sys; sys.modules['ray'] = None; from ripplewalk.stream.cli import main; main()"
    )
    command = Ripplewalk(tmp_path, [sys.executable, "-c", without_ray])
    command("run", "--input", "-", input=EDGES, settings={"cluster.shards": 2}, status=2)
    # The rejected run must not have created a two-shard state.
    run = command("run", "--input", "-", input=EDGES, settings={"cluster.address": "auto"})
    assert "cluster.address is not used" in run.stderr
    rejected = command("rebuild", "two", settings={"cluster.shards": 2}, status=2)
    assert "ripplewalk[cluster]" in rejected.stderr
