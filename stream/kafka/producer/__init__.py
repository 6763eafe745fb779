"""Kafka producers for the edges from `feed`, erasures and dead letters."""
