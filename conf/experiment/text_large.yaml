# @package _global_
# 50M parameters, for GPUs and a large text of your own: add task.path=...
defaults:
  - override /task: text

task:
  size: large
  context: 256
  dropout: 0.1

optimizer:
  lr: 0.0006
  weight_decay: 0.1

schedule:
  warmup_steps: 200
  final_factor: 0.1

trainer:
  steps: 5000
  micro_batch: 16
  eval_every: 250
