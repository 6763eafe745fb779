"""The graph, its training queue, the models and their store. Independent of Kafka and HTTP."""
