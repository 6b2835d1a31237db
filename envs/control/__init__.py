"""Wrappers for control envs, and the families of them that work from an id alone."""
