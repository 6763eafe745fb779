"""Kill actors, nodes and the coordinator at random times during a live stream.

    python -m benchmarks.cluster_faults [--kills 50] [--shards 3] [--seed 0]
    python -m benchmarks.cluster_faults --namespaces [--delay MS] [--kills 3]

The cluster has a head and three worker nodes. Half of the kills do not wait for recovery from the
previous kill. With --namespaces, each node has its own network namespace and a link with latency.
One link is then also disconnected twice: briefly, and until Ray moves its shard. That mode needs
Linux's unshare, nsenter and ip, and /dev/net/tun. Neither mode sends traffic off this machine.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.network import NetworkCluster
from tests.support.cluster_faults import FAULT_TARGETS, FaultInjector
from tests.support.crashes import CrashTestRun, CrashTestStream, Record
from tests.support.ray_cluster import NETWORK_NAMESPACE_PREFIX, RayCluster

_NODE_COUNT = 3
_BRIEF_OUTAGE_SECONDS = 8
_MAX_PAUSE_SECONDS = 5  # maximum delay between kills; approximately the recovery time


def inject_kills(
    chaos: FaultInjector, kill_count: int, chunks: Iterator[list[Record]], rng: random.Random
) -> None:
    fault_types = [FAULT_TARGETS[index % len(FAULT_TARGETS)] for index in range(kill_count)]
    rng.shuffle(fault_types)
    recoveries, was_recovered = defaultdict(list), True
    for fault_type in fault_types:
        fault_time = chaos.inject_fault(fault_type, next(chunks))
        if should_wait := rng.random() < 0.5:
            chaos.wait_for_recovery()
            if was_recovered:
                recoveries[fault_type].append(time.monotonic() - fault_time)
        else:
            time.sleep(rng.uniform(0, _MAX_PAUSE_SECONDS))
        was_recovered = should_wait
    chaos.wait_for_recovery()
    print(f"{kill_count} kills: {dict(Counter(fault_types))}")
    for fault_type, seconds in recoveries.items():
        median, count = statistics.median(seconds), len(seconds)
        print(
            f"{fault_type}: training resumed after a median of {median:.1f} s "
            f"({count} isolated kills)"
        )


def inject_link_outage(
    chaos: FaultInjector, cluster: NetworkCluster, records: list[Record], is_brief: bool
) -> None:
    daemon, node = chaos.daemon, cluster.find_nodes_with_shards()[0]
    reloads = daemon.get_metrics()["ripplewalk_shard_reloads_total"]
    node.is_cut, start_time = True, time.monotonic()
    chaos.deliver_records(records)
    daemon.wait_until(
        lambda: re.search(r"shard \d+ is ", daemon.get("/readyz")[1]), "/readyz to report a shard"
    )
    detection_seconds = time.monotonic() - start_time
    status, text = daemon.post("/v1/vectors", {"ids": [str(vertex) for vertex in range(100)]})
    if is_brief:
        time.sleep(max(start_time + _BRIEF_OUTAGE_SECONDS - time.monotonic(), 0))
        node.is_cut = False
    chaos.wait_for_recovery()
    reloads = daemon.get_metrics()["ripplewalk_shard_reloads_total"] - reloads
    print(
        f"link down {f'for {_BRIEF_OUTAGE_SECONDS} s' if is_brief else 'permanently'}: "
        f"detected after {detection_seconds:.1f} s, "
        f"a query returned {status} ({json.loads(text).get('detail')}), training "
        f"resumed after {time.monotonic() - start_time:.1f} s and {reloads:.0f} reloads",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--shards", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--namespaces", action="store_true")
    parser.add_argument("--delay", type=float, default=2, help="one-way link latency, in ms")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.namespaces and not args.isolated:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--isolated"]
        os.execvp(NETWORK_NAMESPACE_PREFIX[0], [*NETWORK_NAMESPACE_PREFIX, *command])
    slots = -(-args.shards // (_NODE_COUNT - 1))  # the other nodes can host a failed node's shards
    with ExitStack() as stack:
        cluster: Any = (
            NetworkCluster(_NODE_COUNT, slots, args.delay / 1000)
            if args.namespaces
            else RayCluster(_NODE_COUNT, slots)
        )
        stack.enter_context(closing(cluster))
        os.environ.update(cluster.environment)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # An even seed selects delivery through Kafka.
        run = CrashTestRun(CrashTestStream(2 * args.seed), directory, args.kills + 4, stack)
        run.command.settings["snapshots.every"] = "5s"
        chaos, chunks = FaultInjector(cluster, run, args.shards, args.seed), iter(run.chunks)
        chaos.deliver_records(next(chunks))
        chaos.wait_for_recovery()
        inject_kills(chaos, args.kills, chunks, random.Random(args.seed))
        for is_brief in (True, False) if args.namespaces else ():
            inject_link_outage(chaos, cluster, next(chunks), is_brief)
        for chunk in chunks:
            chaos.deliver_records(chunk)
        chaos.wait_for_recovery()
        errors = [] if chaos.daemon.stop() == 0 else [f"nonzero exit status: {chaos.daemon.log}"]
        check_errors, scores = run.verify_state()
        errors += check_errors + run.verify_snapshots()
    print("; ".join(errors) or "the graph is exact, with every vertex trained")
    print("Micro-F1:", ", ".join(f"{name} {score:.1f}" for name, score in scores.items()))
    raise SystemExit(bool(errors))


if __name__ == "__main__":
    main()
