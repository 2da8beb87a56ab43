# AdamW with 2 bytes of state for each trained weight, where it would have 8. It needs bitsandbytes.
_target_: train.optimizers.eight_bit.adamw
lr: 0.002
weight_decay: 0.01
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
