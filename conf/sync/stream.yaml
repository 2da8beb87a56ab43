# As diloco, but a fragment of the weights merges after each step, while training goes on.
mode: stream
every: 32  # steps between two merges of a weight, and so the number of fragments
outer_lr: 1.0  # Nesterov's step on the merged change
outer_momentum: 0.6
early_steps: 200  # in these, a weight is only averaged, every 4 steps
delay: 1  # steps that a worker trains on before it needs what the others have sent
bits: 4  # for each weight's change; or 8
warmup_steps: 0  # exact steps first
