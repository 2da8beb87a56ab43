_target_: train.schedules.Constant
warmup_steps: 0
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
