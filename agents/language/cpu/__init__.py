"""Kernels that are tuned for the CPU."""
