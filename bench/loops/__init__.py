"""One training loop for each system that the benchmarks compare."""
