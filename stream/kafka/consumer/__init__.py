"""Reads Kafka topics into batches of events. The entry point is `source.py`."""
