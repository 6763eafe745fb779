"""The GIL switch interval of the daemon and its shards."""

# Training reacquires the GIL after each kernel. By default, a busy thread would hold it for 5 ms.
SWITCH_INTERVAL_SECONDS = 0.0005
