"""Moving tensors between the workers of one generation."""
