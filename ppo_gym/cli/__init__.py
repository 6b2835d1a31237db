"""The `ppo-gym` command."""
