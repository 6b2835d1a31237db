"""Chats as tokens: templates, reasoning and tool calls."""
