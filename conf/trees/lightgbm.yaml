library: lightgbm
# The rest goes to LightGBM as it is. Add any of its parameters, as in +trees.max_bin=63.
learning_rate: 0.1
num_leaves: 31
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
