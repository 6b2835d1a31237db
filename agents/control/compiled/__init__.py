"""Replaces torch for two small MLPs on the CPU, where a call costs more than its arithmetic.

`actor.py` acts and `step.py` takes a step on a minibatch. `jit.py` compiles both.
"""
