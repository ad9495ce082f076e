"""Set PyTorch up for quick, repeatable training."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from clickscore.cpus import usable_cpus
from clickscore.errors import InputError
from clickscore.runtime.session import Device


def set_up_device(device: Device) -> torch.device:
    """Resolves `--device`, and sets PyTorch's thread count and, on a GPU, determinism for the whole process."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no usable GPU; check the driver, and that torch has CUDA")
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    if device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seeds the generator that dropout draws from on this device. `torch.manual_seed` seeds all, which is slow."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treats denormal floats as zero within the block.

    The L2 penalty drives unused weights toward zero, and just above it the CPU is very slow.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
