"""The agent for control tasks."""
