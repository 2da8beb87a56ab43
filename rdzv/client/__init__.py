"""A node's side of etcd, the hub and pairing."""
