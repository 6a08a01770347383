"""On Hopper, a kernel can be launched while the one before it ends, which saves microseconds of a short step."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def chained(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `follow` before it touches memory."""
    return {"HOPPER": True, "launch_pdl": True} if is_hopper(device) else {"HOPPER": False}


@triton.jit
def follow(HOPPER: tl.constexpr):
    """Waits until the kernel before has ended."""
    if HOPPER:
        tl.extra.cuda.gdc_wait()


@triton.jit
def release(HOPPER: tl.constexpr):
    """Lets the next kernel start, up to its own `follow`. A matmul calls it last, or it would be crowded."""
    if HOPPER:
        tl.extra.cuda.gdc_launch_dependents()
