"""Shards as Ray actors. Import Ray only through connect.py, which sets its environment first."""
