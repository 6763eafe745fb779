"""An in-process transport with fault injection."""

from ripplewalk.engine.cluster.transport import InProcessTransport, ShardUnavailableError
from ripplewalk.engine.store.stored_shard import ShardStore


class UnreliableTransport(InProcessTransport):
    """Restarts a shard with empty memory at random, before or after a request."""

    def __init__(self, shard_count, create_shard, rng):
        super().__init__(shard_count, create_shard)
        self.create_shard, self.rng, self.failure_probability, self.failed_shards = (
            create_shard,
            rng,
            0,
            set(),
        )

    def submit_request(self, shard, request):
        self.inject_random_failure(shard)
        result = super().submit_request(shard, request)
        self.inject_random_failure(shard)
        return result

    submit_scatter = submit_request

    def submit_read(self, shard, request):
        # The purge reads on another thread, where a random draw would be nondeterministic.
        is_purge = request.method is ShardStore.poll_compaction
        return (super().submit_request if is_purge else self.submit_request)(shard, request)

    def inject_random_failure(self, shard):
        if self.rng.random() < self.failure_probability:
            self.restart_shard(shard)
        if shard in self.failed_shards:
            raise ShardUnavailableError(f"shard {shard} has restarted")

    def restart_shard(self, shard):
        self.shards[shard].close()
        self.shards[shard] = self.create_shard()
        self.failed_shards.add(shard)

    def is_reload_required(self):
        return bool(self.failed_shards)

    def reconnect_shards(self):
        self.failed_shards = set()
