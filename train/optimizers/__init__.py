"""Building the optimizer, and updating the weights with it."""
