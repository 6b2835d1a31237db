"""What a run leaves behind and what it shows: its folder, checkpoints, curves and summary."""
