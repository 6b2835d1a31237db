"""Every setting of a run, declared once. Nothing here imports torch, so `--help` is quick."""
