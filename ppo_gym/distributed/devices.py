"""Torch's process-wide state: the device, its memory, the random numbers and the threads."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from ppo_gym.errors import InputError, brief

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_GROWTH_BETWEEN_TRIMS = 2**29  # bytes
_STATM = Path("/proc/self/statm")
_pools = cache(ThreadpoolController)  # finding them takes milliseconds


def choose_device(name: str, prefers_cpu: bool = False) -> torch.device:
    """Under torchrun, each rank of a host takes the CUDA device with its own number."""
    if name == "auto" and prefers_cpu:
        name = "cpu"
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
        said = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(words in str(error) for words in said):
            raise InputError(f"Out of memory ({brief(error)[:120]}). {advice}") from error
        raise


@contextmanager
def cuda_kernels(tf32: bool) -> Iterator[None]:
    """Says whether products in fp32 may use TF32, and keeps attention away from cuDNN, which would
    build a plan for each new shape: one for every token."""
    cuda = torch.backends.cuda
    precision, uses_cudnn = cuda.matmul.fp32_precision, cuda.cudnn_sdp_enabled()
    cuda.matmul.allow_tf32 = (
        tf32  # under its newer name alone, code that reads the older would raise
    )
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.matmul.allow_tf32 = precision == "tf32"
        cuda.matmul.fp32_precision = precision
        cuda.enable_cudnn_sdp(uses_cudnn)


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks, as torch does on a GPU. Left alone it hands them back to the
    kernel, which must then fault in and zero the pages of every pass's activations."""
    # Larger ones still go back: kept, chunks of logits leave gigabytes of unusable holes.
    _tune_malloc(own_pages_from=32 * 2**20, kept=-1)


def return_freed_memory() -> None:
    """The opposite, for shards. What is gathered and freed between them would leave holes."""
    _tune_malloc(own_pages_from=2**20, kept=2**24)


def _tune_malloc(own_pages_from: int, kept: int) -> None:
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (is_tuned or torch.cuda.is_available()):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, own_pages_from)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, kept)


class FreedMemory:
    """Has glibc give its holes to the kernel, whenever they have made the process grow.

    A freed block between two small ones that live on is a little too short for the next aligned
    tensor of its size. So a rollout would otherwise keep the memory of every step's logits.
    """

    def __init__(self) -> None:
        self._resident = _resident_bytes()

    def trim_if_grown(self) -> None:
        if _resident_bytes() - self._resident > _GROWTH_BETWEEN_TRIMS:
            ctypes.CDLL(None).malloc_trim(0)
            self._resident = _resident_bytes()


def _resident_bytes() -> int:
    """Or 0, where there is nothing to trim with."""
    if not _can_trim():
        return 0
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


@cache
def _can_trim() -> bool:
    return platform.libc_ver()[0] == "glibc" and _STATM.exists()


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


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
            # NumPy's own library gets half, since an actor and a critic may use it side by side.
            half = num_threads and max(1, num_threads // 2)
            with (
                _pools().limit(limits=num_threads, user_api="blas"),
                _pools().select(prefix="libscipy_openblas").limit(limits=half),
            ):
                yield
        finally:
            torch.set_num_threads(threads)
