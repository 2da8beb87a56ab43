# Every gradient is summed in full at every step.
mode: exact
bucket_mb: 4  # gradients leave in buckets of this size, during the last backward pass
