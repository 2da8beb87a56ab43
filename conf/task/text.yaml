_target_: train.tasks.text.Text
path: null  # a text file or a folder of them; null: Tiny Shakespeare
encoding: null  # null: UTF-8, UTF-16, UTF-32 or Windows-1252, whichever fits
size: tiny  # tiny (0.3M parameters), small (3M), medium (11M) or large (50M)
context: 128  # in bytes
dropout: 0.0
sample_bytes: 300  # generated for TensorBoard after each evaluation
# A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.
