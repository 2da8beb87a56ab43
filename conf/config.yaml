# Adding a key, here or in any other YAML file, your own task's too:
# A run's name is a hash of the settings that shape its result, so a new key would start a new run. To go on resuming
# earlier runs, also list the key under `_added_` beside it, with the value that gives the earlier behaviour:
#
#   label_smoothing: 0.0
#   _added_: {label_smoothing: 0.0}
#
# At that value, the key is no part of a run's name or identity. Any other value gives another run.

defaults:
  - _self_
  - optimizer: adamw
  - schedule: cosine
  - sync: exact
  - parallel: data
  - task: fashion
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run: null  # the run's name when there is no --rdzv_id; null: the task's name and a hash of the settings
output_dir: outputs  # where this machine keeps its checkpoints

trainer:
  steps: null  # wins over epochs
  epochs: 3
  global_batch: 128  # samples in one step, however many workers share them
  micro_batch: 32  # samples in one forward pass, on this node; auto: the most that fit
  clip_norm: 1.0  # null: no clipping
  eval_every: null  # in steps; null: after each epoch, but at least 100 steps apart
  monitor: val/loss  # the metric that chooses the best checkpoint
  monitor_mode: min  # or max
  patience: null  # stop after so many evaluations in a row without a better value
  ema: null  # such as 0.999: evaluate and export a moving average of the weights
  skip_bad_samples: 0  # so many unreadable or NaN samples are named and left out
  init_from: null  # a run, or a .safetensors file, whose weights this run starts from
  continue_from: null  # a run whose weights and optimizer state this run starts from
  standby: auto  # PCs that would slow the run down wait as spares; off: every PC trains
  device: auto  # or cpu, cuda, cuda:N, mps
  precision: auto  # or bf16, fp16, fp32, fp64
  tf32: true  # faster, slightly rounder fp32 products on RTX 30-series GPUs and later
  compile: false  # torch.compile, on the nodes where it works
  loader_workers: null  # processes that fetch ahead; null: 2 beside a GPU, none on a CPU

checkpoint:
  every_seconds: 60
  keep: 3  # besides the best one

# Hydra's timestamped folders would differ on every node and restart. The run's folder takes their place.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}/sweeps
    subdir: .
