"""The vector table, the published embeddings, and link scores."""
