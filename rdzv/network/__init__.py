"""Whether one machine can reach another, and why not."""
