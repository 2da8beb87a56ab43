# Muon for the hidden layers' matrices, and AdamW for biases, norms, embeddings and the head. Both use these two values.
_target_: train.optimizers.muon.Muon
lr: 0.002
weight_decay: 0.01
momentum: 0.95  # Muon's
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
