"""The HTTP server: queries, the live page, metrics and health checks."""
