"""Timing on a GPU, and the card's own measured limits."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch


class Limits(NamedTuple):
    flops: float  # a second, in a large bfloat16 matrix product
    bandwidth: float  # bytes a second, in a large copy

    def floor(self, flops: float, touched_bytes: float) -> float:
        return max(flops / self.flops, touched_bytes / self.bandwidth)

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name()}: {self.flops / 1e12:.0f} TFLOP/s, {self.bandwidth / 1e12:.2f} TB/s"


@functools.cache
def _other_data() -> torch.Tensor:
    return torch.ones(2**27, device="cuda")  # ten times Hopper's L2 cache


def release() -> None:
    """Gives back the memory that timing took."""
    _other_data.cache_clear()
    torch.cuda.empty_cache()


def seconds(work: Callable[[], object], *, graph: bool = True, repeats: int = 9) -> float:
    """The median time of `work`, with nothing of its own left in the L2 cache."""
    work()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            work()
        work = captured.replay
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    torch.cuda._sleep(repeats * 10**6)  # lets the host get ahead, so that the card never waits for a launch
    for start, end in events:
        _other_data().sum()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000


def measure_limits() -> Limits:
    left, right = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 2**28, device="cuda")
    return Limits(
        flops=2 * 8192**3 / seconds(lambda: left @ right.T, graph=False),
        bandwidth=2 * source.nbytes / seconds(lambda: target.copy_(source), graph=False),
    )
