# Lowers the rate when trainer.monitor has stopped getting better.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2  # so many evaluations without a better value are tolerated
warmup_steps: 0
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
