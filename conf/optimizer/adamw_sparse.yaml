# SparseAdam for the embeddings that have sparse=True, and AdamW for the rest. Only the rows in use are sent.
_target_: train.optimizers.sparse.SparseAdamW
lr: 0.002
weight_decay: 0.01  # not for those embeddings
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
