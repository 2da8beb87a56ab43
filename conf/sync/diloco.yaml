# Each worker trains its own copy on its share of each batch, and the copies are merged now and then.
mode: diloco
every: 64  # steps between two merges
outer_lr: 1.0  # Nesterov's step on the merged change
outer_momentum: 0.6
warmup_steps: 200  # exact steps first
