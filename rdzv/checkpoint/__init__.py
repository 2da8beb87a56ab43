"""Checkpoints. Only `snapshot` and `archive` need torch; the coordinator uses the rest."""
