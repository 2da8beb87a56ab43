"""`rdzv.elastic`: a `transformers.Trainer` that runs its steps through a Replica."""
