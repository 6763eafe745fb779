"""Finite batch jobs, and the pipeline setup that they share with the daemon."""
