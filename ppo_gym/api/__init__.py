"""The commands as functions: from settings to a `PPO`, and from a run folder to a policy."""
