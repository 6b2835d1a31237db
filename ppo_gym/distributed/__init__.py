"""Where the arithmetic runs: devices, ranks and shards."""
