# Each worker keeps a shard of every parameter, and takes a share of each batch. It needs a fast link.
mode: fsdp
memory_gb: null  # what this worker may use of its device; null: what is free at the start
