"""Fault injection for a sharded daemon on Ray that is consuming a live stream."""

import random
import time
from contextlib import suppress

import psutil

FAULT_TARGETS = ("actor", "node", "coordinator")


class FaultInjector:
    """Injects faults into `run`, a Kafka run from `crashes`. The calling process must have the
    cluster's environment variables."""

    def __init__(self, cluster, run, shards, seed):
        self._cluster, self._run, self._rng = cluster, run, random.Random(seed)
        run.command.settings |= {"cluster.shards": shards, "cluster.address": cluster.address}
        self.daemon = run.command.start("run")
        self.sent_count = 0

    def deliver_records(self, records):
        self._run.deliver_records(records)
        self.sent_count += len(records)

    def inject_fault(self, target, records):
        """Kill a `target` at a random point while delivering `records`. Return the kill time."""
        split_index = self._rng.randrange(len(records) + 1)
        self.deliver_records(records[:split_index])
        time.sleep(self._rng.uniform(0, 0.3))
        assert self.daemon.popen.poll() is None, self.daemon.log
        killed_at = time.monotonic()
        if target == "coordinator":
            self.daemon.kill()
            self.daemon = self._run.command.start("run")
        elif target == "node":
            self._cluster.kill_node(self._rng.choice(self._cluster.find_nodes_with_shards()))
            self._cluster.add_node()
        else:
            self.daemon.wait_until(self._kill_random_actor, "an actor to kill")
        self.deliver_records(records[split_index:])
        return killed_at

    def wait_for_recovery(self):
        """Wait until every shard is available and all delivered records are trained."""
        self.daemon.wait_until_trained(self.sent_count).wait_until_ready().wait_until_trained(
            self.sent_count
        )

    def _kill_random_actor(self):
        with suppress(psutil.NoSuchProcess, IndexError):
            self._rng.choice(self._cluster.list_actors()).kill()
            return True
