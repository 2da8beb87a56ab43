_target_: torch.optim.SGD
lr: 0.05
weight_decay: 0.0
momentum: 0.9
