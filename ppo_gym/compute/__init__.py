"""Where the arithmetic runs: devices, ranks, sharding, the optimiser and seeding."""
