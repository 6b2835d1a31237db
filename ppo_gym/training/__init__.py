"""What surrounds any training loop: callbacks, loggers, the monitor and the console."""
