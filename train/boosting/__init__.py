"""Gradient-boosted trees on a table."""
