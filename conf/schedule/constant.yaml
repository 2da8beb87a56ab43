_target_: train.schedules.Constant
warmup_steps: 0
