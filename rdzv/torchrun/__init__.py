"""Our side of torchrun: the handler behind `--rdzv_backend=etcd`."""
