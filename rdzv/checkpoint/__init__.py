"""Checkpoints. Only `snapshot`, `shards` and the archives need torch; the coordinator uses the rest."""
