"""The outputs for surprising edges: the HTTP endpoint, a Kafka topic and a file."""
