# Each worker trains its own copy on its share of each batch, and the copies are merged now and then.
mode: diloco
every: 32  # steps between two merges
outer_lr: 1.0  # Nesterov's step on the merged change
outer_momentum: 0.3
warmup_steps: 10  # exact steps first
