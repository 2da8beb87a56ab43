_target_: torch.optim.AdamW
lr: 0.002
weight_decay: 0.01
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
