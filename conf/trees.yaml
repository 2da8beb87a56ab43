# For train/trees.py. docs/trees.md has the guide.
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
defaults:
  - _self_
  - trees: lightgbm
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run: null  # the run's name when there is no --rdzv_id; null: the library's name and a hash of the settings
output_dir: outputs  # where this machine keeps its checkpoints

data:
  path: ???  # a CSV or Parquet file
  target: ???  # the column to predict
  kind: auto  # or classes, numbers
  validation: 0.2  # the fraction of rows held out
  ignore: []  # columns to leave out
  categorical: []  # columns of numbers that are only codes
  missing: []  # more spellings of "no value", such as -999
  decimal: null  # . or , where the file does not show which
  encoding: null  # null: UTF-8, UTF-16 or Windows-1252, whichever fits
  date_format: null  # such as %d/%m/%Y, where a column does not show its order; or by column, as {sold: "%Y%m%d"}
  totals: auto  # rows that sum up others are left out; keep: all rows are data

trainer:
  steps: 200  # boosting rounds
  compare: 0  # first time so many rounds on all nodes, and on each alone, and say which wins

checkpoint:
  every_seconds: 60
  keep: 3

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}/sweeps
    subdir: .
