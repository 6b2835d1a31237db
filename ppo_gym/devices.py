"""Chooses a torch device, and says what to do when its memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ppo_gym.errors import InputError, brief


def choose_device(name: str) -> torch.device:
    """Under torchrun, each rank of a host takes the CUDA device with its own number."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    check_device(name)
    return torch.device(name)


def check_device(name: str) -> None:
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # each backend has its own way to refuse
        raise InputError(
            f'The device "{name}" cannot be used ({brief(error)}). Use auto, cpu, cuda or mps.'
        ) from error


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turns running out of memory, on any device, into a message that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        said = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(words in str(error) for words in said):
            raise InputError(f"Out of memory ({brief(error)[:120]}). {advice}") from error
        raise
