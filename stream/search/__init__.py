"""Nearest-neighbour search, recommendation search and 2-D projection."""
