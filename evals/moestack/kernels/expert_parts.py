"""What the experts' matmuls share, in every precision."""

import triton
import triton.language as tl


@triton.jit
def activate(gate, up, alpha, limit, KIND: tl.constexpr):
    if KIND == "silu":
        activated = gate * tl.sigmoid(gate) * up
    elif KIND == "gelu":
        activated = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        activated = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        gate = tl.minimum(gate, limit)
        activated = gate * tl.sigmoid(alpha * gate) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    return activated


@triton.jit
def locate(starts, experts, column_tiles, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, first and last row, and column tile. Neighbours share weights, for the L2 cache."""
    every = tl.arange(0, EXPERTS)
    counts = tl.load(starts + every + 1, every < experts, 0) - tl.load(starts + every, every < experts, 0)
    programs = tl.cdiv(counts, ROWS) * column_tiles
    earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.minimum(tl.sum(earlier.to(tl.int32)), experts - 1)
    local = tl.program_id(0) - tl.sum(tl.where(earlier & (every < expert), programs, 0))
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    row_tiles = tl.maximum(tl.cdiv(end - start, ROWS), 1)
    return expert.to(tl.int64), start + local % row_tiles * ROWS, end, local // row_tiles
