"""The coordinator's HTTP service for checkpoints, curves, logs and the relay. PCs open every connection."""
