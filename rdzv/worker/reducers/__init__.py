"""How gradients are combined at a step: `replicated` for a Replica, and `sharded` for a Team."""
