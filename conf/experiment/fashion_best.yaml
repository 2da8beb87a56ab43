# @package _global_
# A wider CNN, trained for longer.
defaults:
  - override /task: fashion

task:
  channels: 32
  hidden: 256
  dropout: 0.3
  batch_norm: true
  flip: true

trainer:
  epochs: 8
  micro_batch: 64
