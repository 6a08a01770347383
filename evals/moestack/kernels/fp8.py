"""FP8: quantises activations in groups of 128 along each row, and multiplies them by weights scaled in blocks."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moestack.kernels.expert_parts import activate, curve, load, locate, rows_of, steps_of
from moestack.kernels.launching import chained, follow, release
from moestack.kernels.tiles import Tile
from moestack.quant.fp8 import BLOCK, FP8, FP8_MAX

_ROWS = 16
_BLOCK = tl.constexpr(BLOCK)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    source, out, scales, rows, width,
    LARGEST: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow(HOPPER)
    release(HOPPER)
    groups = tl.cdiv(width, GROUP)
    group = tl.program_id(0) % groups
    row = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = group * GROUP + tl.arange(0, GROUP)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    places = row[:, None] * width + column[None, :]
    values = tl.load(source + places, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / LARGEST
    tl.store(out + places, (values / scale[:, None]).to(out.dtype.element_ty), inside)
    tl.store(scales + row * groups + group, scale, row < rows)


def quantize_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = values.shape
    groups = -(-width // BLOCK)
    out = values.new_empty(rows, width, dtype=FP8)
    scales = values.new_empty(rows, groups, dtype=torch.float32)
    _quantize[(-(-rows // _ROWS) * groups,)](
        values.contiguous(), out, scales, rows, width, LARGEST=FP8_MAX, ROWS=_ROWS, GROUP=BLOCK, **chained(out.device)
    )
    return out, scales


def tma_operands(tile: Tile, inputs: torch.Tensor, weights: torch.Tensor, *, gated: bool) -> tuple[Any, Any]:
    """What `scaled_matmul` takes in their place with TMA."""
    return (
        inputs if gated else TensorDescriptor.from_tensor(inputs, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weights.flatten(0, 1), [tile.columns // 2, tile.depth]),
    )


@triton.jit(do_not_specialize=["experts", "top_k"])
def scaled_matmul(
    inputs, weights, input_scales, weight_scales, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    # A tile is two halves, each within one scale block: the gate and the up projection, or else neighbouring columns.
    # Scaling a half then takes one multiply-add an element, and only half a tile of further registers.
    HALF: tl.constexpr = COLUMNS // 2
    OUTPUTS: tl.constexpr = COLUMNS // PARTS
    tl.static_assert(DEPTH == _BLOCK and HALF <= _BLOCK)
    follow(HOPPER)
    column_tiles = tl.cdiv(width, OUTPUTS)
    expert, first, end, column_tile = locate(order, starts, experts, column_tiles, EXPERTS, ROWS)
    if (first >= end) | (column_tile >= column_tiles):
        return

    source, target, real = rows_of(order, first, end, top_k, ACTIVATION, ROWS)
    lane, inner = tl.arange(0, HALF), tl.arange(0, DEPTH)
    low_start = column_tile * OUTPUTS
    high_start = low_start + (OUTPUTS - HALF)
    low_unit, high_unit = tl.minimum(low_start + lane, width - 1), tl.minimum(high_start + lane, width - 1)
    low_part, high_part = expert * PARTS, expert * PARTS + (PARTS - 1)
    TMA_INPUTS: tl.constexpr = TMA and ACTIVATION is None  # gate and up gather theirs, row by row
    if not TMA:
        low_weights, high_weights = weights + low_part * width * depth, weights + high_part * width * depth
        low_places = low_unit[:, None] * depth + inner[None, :]
        high_places = high_unit[:, None] * depth + inner[None, :]
    if not TMA_INPUTS:
        left = inputs + source[:, None] * depth + inner[None, :]
    steps, blocks = steps_of(depth, DEPTH), tl.cdiv(width, _BLOCK)
    input_scales += source * steps
    low_scales = weight_scales + (low_part * blocks + low_start // _BLOCK) * steps
    high_scales = weight_scales + (high_part * blocks + tl.minimum(high_start // _BLOCK, blocks - 1)) * steps

    low = tl.zeros([HALF, ROWS] if SWAP else [ROWS, HALF], tl.float32)
    high = tl.zeros_like(low)
    by_row, by_low, by_high = tl.load(input_scales), tl.load(low_scales), tl.load(high_scales)
    for step in range(steps):
        inside = (inner < depth - step * DEPTH)[None, :]
        if TMA_INPUTS:
            a = inputs.load([first, step * DEPTH])
        else:
            a = load(left, inside, EVEN)
            left += DEPTH
        if TMA:  # a copy reads on into the next expert's rows, whose results are not stored
            b = weights.load([(low_part * width + low_start).to(tl.int32), step * DEPTH])
            c = weights.load([(high_part * width + high_start).to(tl.int32), step * DEPTH])
        else:
            b, c = load(low_weights + low_places, inside, EVEN), load(high_weights + high_places, inside, EVEN)
            low_weights += DEPTH
            high_weights += DEPTH
        low_factor, high_factor = by_row * by_low, by_row * by_high
        ahead = tl.minimum(step + 1, steps - 1)  # Triton fetches the operands early, but not their scales
        by_row = tl.load(input_scales + ahead)
        by_low, by_high = tl.load(low_scales + ahead), tl.load(high_scales + ahead)
        if SWAP:
            low += tl.dot(b, a.T) * low_factor[None, :]
            high += tl.dot(c, a.T) * high_factor[None, :]
        else:
            low += tl.dot(a, b.T) * low_factor[:, None]
            high += tl.dot(a, c.T) * high_factor[:, None]
    release(HOPPER)

    if SWAP:
        low, high = low.T, high.T
    if bias is not None:
        low += tl.load(bias + low_part * width + low_unit).to(tl.float32)[None, :]
        high += tl.load(bias + high_part * width + high_unit).to(tl.float32)[None, :]
    real, target = real[:, None], target.to(tl.int64)[:, None]
    places = out + target * width + lane[None, :]
    if PARTS == 1:
        low, high = curve(low, ACTIVATION), curve(high, ACTIVATION)
        tl.store(places + high_start, high.to(out.dtype.element_ty), real & (high_start + lane < width)[None, :])
    elif ACTIVATION == "custom":  # rows are twice as wide, and hold both as they are
        places += target * width
        tl.store(places + width + low_start, high.to(out.dtype.element_ty), real & (low_start + lane < width)[None, :])
    else:
        low = activate(low, high, alpha, limit, ACTIVATION)
    tl.store(places + low_start, low.to(out.dtype.element_ty), real & (low_start + lane < width)[None, :])
