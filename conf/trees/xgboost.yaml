library: xgboost
# The rest goes to XGBoost as it is. Add any of its parameters, as in +trees.subsample=0.8.
learning_rate: 0.1
max_depth: 6
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
