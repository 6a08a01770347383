"""Sorts (token, expert) pairs by expert, with no atomics and no word to the host."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pairs"])
def _group(ids, order, starts, pairs, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        chosen = tl.load(ids + first + lanes, first + lanes < pairs, -1).to(tl.int32)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    place = tl.sum(lower)
    tl.store(starts + expert, place)
    for first in range(0, pairs, BLOCK):
        mine = tl.load(ids + first + lanes, first + lanes < pairs, -1).to(tl.int32) == expert
        tl.store(order + place + tl.cumsum(mine.to(tl.int32)) - 1, first + lanes, mine)
        place += tl.sum(mine.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, place)


def group_by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = ids.numel()
    order = ids.new_empty(pairs, dtype=torch.int32)
    starts = ids.new_empty(experts + 1, dtype=torch.int32)
    block, warps = (256, 2) if pairs <= 512 else (2048, 8) if pairs <= 8192 else (8192, 16)
    _group[(experts,)](ids.contiguous(), order, starts, pairs, BLOCK=block, num_warps=warps)
    return order, starts
