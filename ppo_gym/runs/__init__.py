"""The run folder on disk: its settings, checkpoints and curves."""
