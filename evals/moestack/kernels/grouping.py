"""Sorts (token, expert) pairs by expert, with no atomics and no word to the host."""

import torch
import triton
import triton.language as tl

from moestack.kernels.launching import chained, follow, release

_CHUNK = 1024  # pairs
_FEW = 8192  # up to this many, one launch that reads them all for each expert is faster than two


@triton.jit(do_not_specialize=["pairs"])
def _group(ids, order, starts, pairs, BLOCK: tl.constexpr, HOPPER: tl.constexpr):
    follow(HOPPER)
    release(HOPPER)
    expert, pair = tl.program_id(0), tl.arange(0, BLOCK)
    chosen = tl.load(ids + pair, pair < pairs, -1).to(tl.int32)
    place, mine = tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32)), (chosen == expert).to(tl.int32)
    tl.store(starts + expert, place)
    tl.store(order + place + tl.cumsum(mine) - 1, pair, chosen == expert)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, place + tl.sum(mine))


@triton.jit
def _chunk(ids, pairs, experts, CHUNK: tl.constexpr):
    """Pairs without an expert count as one past the last."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    chosen = tl.load(ids + pair, pair < pairs, -1).to(tl.int32)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts)


@triton.jit(do_not_specialize=["pairs", "experts"])
def _count(ids, counts, pairs, experts, CHUNK: tl.constexpr, BINS: tl.constexpr):
    tl.store(
        counts + tl.program_id(0) * BINS + tl.arange(0, BINS), tl.histogram(_chunk(ids, pairs, experts, CHUNK), BINS)
    )


@triton.jit(do_not_specialize=["pairs", "experts"])
def _place(ids, counts, order, starts, pairs, experts, CHUNK: tl.constexpr, BINS: tl.constexpr, CHUNKS: tl.constexpr):
    own, every = tl.program_id(0), tl.arange(0, BINS)
    total, earlier = tl.zeros([CHUNKS, BINS], tl.int32), tl.zeros([CHUNKS, BINS], tl.int32)
    for first in range(0, tl.num_programs(0), CHUNKS):
        chunk = (first + tl.arange(0, CHUNKS))[:, None]
        counted = tl.load(counts + chunk * BINS + every[None, :], chunk < tl.num_programs(0), 0)
        total += counted
        earlier += tl.where(chunk < own, counted, 0)
    loads, here = tl.sum(total, 0), tl.load(counts + own * BINS + every)
    begins = tl.cumsum(loads) - loads
    tl.store(starts + every, begins, every <= tl.where(own == 0, experts, -1))
    # From an expert's run in the sorted chunk to its place among all the pairs.
    shifts = begins + tl.sum(earlier, 0) - (tl.cumsum(here) - here)
    lane = tl.arange(0, CHUNK)
    keys = tl.sort(_chunk(ids, pairs, experts, CHUNK) * CHUNK + lane)
    tl.store(order + lane + tl.gather(shifts, keys // CHUNK, 0), own * CHUNK + keys % CHUNK, keys // CHUNK < experts)


def group_by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    pairs, ids = ids.numel(), ids.contiguous()
    order = ids.new_empty(pairs, dtype=torch.int32)
    starts = ids.new_empty(experts + 1, dtype=torch.int32)
    if pairs <= _FEW:
        block, warps = (512, 4) if pairs <= 512 else (2048, 8) if pairs <= 2048 else (_FEW, 16)
        _group[(experts,)](ids, order, starts, pairs, BLOCK=block, num_warps=warps, **chained(ids.device))
        return order, starts
    chunks, bins = -(-pairs // _CHUNK), max(256, 1 << experts.bit_length())
    counts = ids.new_empty(chunks, bins, dtype=torch.int32)
    _count[(chunks,)](ids, counts, pairs, experts, CHUNK=_CHUNK, BINS=bins, num_warps=8)
    _place[(chunks,)](
        ids, counts, order, starts, pairs, experts, CHUNK=_CHUNK, BINS=bins, CHUNKS=max(1, 8192 // bins), num_warps=8
    )
    return order, starts
