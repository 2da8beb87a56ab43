"""What names a run, and what its nodes and checkpoints must agree on."""
