"""Metrics and log lines, from every worker to one curve for each run."""
