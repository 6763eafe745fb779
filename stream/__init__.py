"""Everything around the engine: sources, the daemon, HTTP and the commands."""
