"""A whole cluster in one process: workers on threads, over real Gloo and a real hub, and an etcd in memory."""
