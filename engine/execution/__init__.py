"""The engine interface and its single-process implementation. `cluster` has the sharded engine."""
