"""Random faults on a real cluster. `make chaos` runs long; tests/test_chaos.py runs short."""
