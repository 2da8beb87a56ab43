"""Benchmarks. They borrow the LAN of tests/harness, so they need Linux and root."""
