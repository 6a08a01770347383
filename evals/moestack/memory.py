"""A device's memory: how much there is, and how much some work takes."""

from collections.abc import Callable

import psutil
import torch


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def total_memory(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def held_for_reuse(device: torch.device) -> int:
    """An earlier model's weights lie in one block, which a small tensor can keep from the driver but not from torch."""
    return 0 if device.type == "cpu" else torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def peak_of(work: Callable[[], object], device: torch.device) -> int:
    """The GPU memory that `work` needs for a while, beyond what it keeps."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    work()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
