"""Which samples a step trains on, the randomness that goes with them, and the loader that fetches them."""
