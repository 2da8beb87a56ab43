"""The hub: the coordinator's HTTP service for checkpoints, curves and logs. The PCs open every connection."""
