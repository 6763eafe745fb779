"""The pipeline that moves batches from a source through the engine into the store."""
