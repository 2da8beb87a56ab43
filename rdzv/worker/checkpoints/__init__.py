"""Saving, delivering, resuming and healing a worker's state. `manager` writes the checkpoints."""
