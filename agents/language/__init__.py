"""The agent for text."""
