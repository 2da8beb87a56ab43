# A few directions of each gradient matrix travel. What they miss is added to the next step's.
mode: powersgd
rank: 16  # directions for each matrix
warmup_steps: 200  # exact steps first
