"""`rdzv.Replica`: a worker's training state, kept in step with the others' through any fault."""
