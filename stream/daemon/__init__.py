"""The daemon: a pipeline on Kafka, with HTTP, metrics and the change feed."""
