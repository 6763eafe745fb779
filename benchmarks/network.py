"""A Ray cluster started with `ray start`, with each node in a separate network namespace.

A link is a pair of TAP devices. This process forwards frames between them, so it can delay or drop
them on a kernel without netem. The caller must already be in a namespace with no external route.
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ripplewalk.stream.cluster.private import create_temp_directory, disable_cloud_detection
from tests.support.processes import wait_until
from tests.support.ray_cluster import build_node_environment, find_actor_processes, kill_tree

_SUBNET, _MTU = "10.77.0", 9000
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


@dataclass
class Node:
    process: psutil.Popen
    is_cut: bool = False


def _run_ip_command(command: str, namespace_pid: int | None = None) -> None:
    prefix = ["nsenter", f"--net=/proc/{namespace_pid}/ns/net"] if namespace_pid else []
    subprocess.run([*prefix, "ip", *command.split()], check=True)


def _open_tap_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
    _run_ip_command(f"link set {name} mtu {_MTU}")
    return device


class NetworkCluster:
    """The head node runs in the caller's namespace and has no CPU resources for shards."""

    def __init__(self, node_count: int, slots: int, delay: float) -> None:
        if set(psutil.net_if_addrs()) - {"lo", "sit0", "tunl0"}:
            raise SystemExit("NetworkCluster requires a network namespace that has only loopback")
        self._directory, self._slots, self._delay = create_temp_directory(), slots, delay
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self._node_environment = build_node_environment(
            self.environment | disable_cloud_detection(self._directory)
        )
        self._event_loop = asyncio.new_event_loop()
        threading.Thread(target=self._event_loop.run_forever, daemon=True).start()
        _run_ip_command("link add name switch type bridge")
        _run_ip_command(f"address add {_SUBNET}.1/24 dev switch")
        _run_ip_command("link set switch up")
        self.address, self._host_count = f"{_SUBNET}.1:6379", 1
        self.nodes: list[Node] = []
        head = ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false"]
        self._head = self._spawn_node([], head)
        self._wait_until_started(self._head)
        for _ in range(node_count):
            self.add_node()

    def add_node(self) -> None:
        self._host_count += 1
        options = [f"--address={self.address}", f"--num-cpus={self._slots}"]
        node = Node(self._spawn_node(["unshare", "--net"], options))
        pid, parent_namespace = node.process.pid, Path("/proc/self/ns/net").readlink()
        wait_until(
            lambda: Path(f"/proc/{pid}/ns/net").readlink() != parent_namespace, "a namespace"
        )
        host_device, node_device = f"near{self._host_count}", f"far{self._host_count}"
        descriptors = _open_tap_device(host_device), _open_tap_device(node_device)
        _run_ip_command(f"link set {host_device} master switch up")
        _run_ip_command(f"link set {node_device} netns {pid}")
        _run_ip_command(f"address add {_SUBNET}.{self._host_count}/24 dev {node_device}", pid)
        for device in ("lo", node_device):
            _run_ip_command(f"link set {device} up", pid)
        for source, target in (descriptors, descriptors[::-1]):
            self._event_loop.call_soon_threadsafe(
                self._event_loop.add_reader, source, self._forward_frame, node, source, target
            )
        self._wait_until_started(node.process)
        self.nodes.append(node)

    def kill_node(self, node: Node) -> None:
        self.nodes.remove(node)
        node.is_cut = True  # a crashed machine does not close its connections
        with suppress(psutil.NoSuchProcess):
            kill_tree(node.process)

    def find_nodes_with_shards(self) -> list[Node]:
        return [node for node in self.nodes if find_actor_processes(node.process)] or self.nodes

    def list_actors(self) -> list[psutil.Process]:
        return [actor for node in self.nodes for actor in find_actor_processes(node.process)]

    def close(self) -> None:
        for node in list(self.nodes):
            self.kill_node(node)
        kill_tree(self._head)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _spawn_node(self, prefix: list[str], options: list[str]) -> psutil.Popen:
        """Spawn a node that blocks on a line from stdin, so that its link can be created first."""
        ray = [str(Path(sys.executable).with_name("ray")), "start", "--block", *options]
        ray += [
            f"--node-ip-address={_SUBNET}.{self._host_count}",
            f"--object-store-memory={128 << 20}",
        ]
        with self._log_path.open("w") as log:
            return psutil.Popen(
                [*prefix, "sh", "-c", 'read go && exec "$@"', "sh", *ray],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._node_environment | {"PYTHONUNBUFFERED": "1"},
            )

    @property
    def _log_path(self) -> Path:
        return self._directory / f"node-{self._host_count}.log"

    def _wait_until_started(self, process: psutil.Popen) -> None:
        process.stdin.write(b"\n")
        process.stdin.close()
        wait_until(
            lambda: "runtime started" in self._log_path.read_text() or process.poll(), "a node"
        )
        if process.poll():
            raise SystemExit(self._log_path.read_text())

    def _forward_frame(self, node: Node, source: int, target: int) -> None:
        def write_frame(frame: bytes) -> None:
            with suppress(OSError):  # the device is down, or was deleted with its namespace
                os.write(target, frame)

        try:
            frame = os.read(source, 2 * _MTU)
        except OSError:
            self._event_loop.remove_reader(source)
        else:
            if not node.is_cut:
                self._event_loop.call_later(self._delay, write_frame, frame)
