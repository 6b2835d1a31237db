"""Calls a user's functions, plain or async: side by side, within a time limit, and again."""
