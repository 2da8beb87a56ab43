"""Who is in: one protocol on etcd, for nodes and for workers. docs/architecture.md describes it."""
