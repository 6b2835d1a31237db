"""Collects rollouts from any vector env, and stores them."""
