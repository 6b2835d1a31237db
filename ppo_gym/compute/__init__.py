"""Where the arithmetic runs: devices, ranks, sharding, batches, statistics and the optimiser."""
