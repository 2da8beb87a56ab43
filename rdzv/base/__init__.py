"""What every layer may use: errors, the console, files, paths, addresses, threads, the cache and the timeouts."""
