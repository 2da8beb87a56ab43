_target_: torch.optim.SGD
lr: 0.05
weight_decay: 0.0
momentum: 0.9
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
