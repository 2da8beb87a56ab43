_target_: train.tasks.fashion.Fashion
channels: 16
hidden: 128
dropout: 0.1
batch_norm: false
flip: false  # mirror half of the training images
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
