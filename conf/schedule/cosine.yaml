_target_: train.schedules.Cosine
warmup_steps: 20
final_factor: 0.0  # of optimizer.lr, at the end of the run
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
