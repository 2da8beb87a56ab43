"""`rdzv serve`: etcd, the hub and TensorBoard. Nothing here imports torch."""
