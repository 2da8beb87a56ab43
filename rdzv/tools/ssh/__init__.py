"""`rdzv launch`: starting a node on each PC, over the user's own OpenSSH."""
