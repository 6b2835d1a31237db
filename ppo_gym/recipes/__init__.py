"""From settings to a `PPO`, and from a run folder to a `PPO` or a policy."""
