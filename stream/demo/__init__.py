"""The demo command, and the graph generator that it shares with the tests and benchmarks."""
