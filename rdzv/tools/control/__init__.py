"""Seeing and steering every run from one machine."""
