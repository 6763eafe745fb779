"""Process-level support for all commands: logging, signal handling and the memory limit."""
