"""The queue of pending training work, and the trainer that executes it in rounds."""
