"""Sharing a step by the workers' speeds, and reporting how fast the cluster is."""
