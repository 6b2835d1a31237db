"""Generates tokens with a KV cache."""
