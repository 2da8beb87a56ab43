"""A training process. `step_machine` runs each step, for `Replica` and `Team` alike."""
