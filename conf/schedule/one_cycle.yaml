# Up to optimizer.lr and down again, over the whole run. So another length gives another run.
_target_: torch.optim.lr_scheduler.OneCycleLR
pct_start: 0.3  # the share of the run in which the rate rises
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
