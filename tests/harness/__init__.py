"""Real processes and networks for the tests and benchmarks."""
