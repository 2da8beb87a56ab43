"""The device that this worker computes on: its precision and its memory."""
