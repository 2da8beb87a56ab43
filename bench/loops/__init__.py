"""One training loop for each system that bench/pauses.py compares."""
