"""`rdzv serve`: etcd, the hub, the certificate authority and TensorBoard. Nothing here imports torch."""
