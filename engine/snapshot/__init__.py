"""Snapshots: exports of the embeddings to files that other programs read."""
