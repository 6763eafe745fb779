"""Kafka client factories, and the consumer, producer and writer election packages."""
