"""Decodes records into events: formats, field mappings and edge validation."""
