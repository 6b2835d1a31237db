"""Torch's process-wide state: the random numbers and the threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)  # finding them takes milliseconds


def derive_seed(*numbers: int) -> int:
    """A well-mixed seed below 2^30, so that runs with neighbouring seeds share no episodes."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) >> 2


@contextmanager
def seeded(seed: int, device: torch.device, num_threads: int | None = None) -> Iterator[None]:
    """Seed torch and set its threads, then leave both as they were found."""
    threads = torch.get_num_threads()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        # torch.manual_seed takes milliseconds, to leave word for devices that are not in use.
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        torch.set_num_threads(num_threads or threads)
        try:
            with _pools().limit(limits=num_threads, user_api="blas"):  # NumPy's
                yield
        finally:
            torch.set_num_threads(threads)
