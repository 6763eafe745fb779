"""Sharded execution: vertex and edge placement, the coordinator, and replica synchronisation."""
