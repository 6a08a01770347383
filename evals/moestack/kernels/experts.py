"""The experts' two matrix products, and the weighted sum of their outputs."""

import torch
import triton
import triton.language as tl

from moestack.kernels.tiles import Tile, choose_tile
from moestack.moe.weights import BLOCK, Activation, Projection


@triton.jit
def _activate(gate, up, alpha, limit, KIND: tl.constexpr):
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
def _locate(starts, experts, column_tiles, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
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


@triton.jit(do_not_specialize=["experts", "top_k"])
def _matmul(
    inputs, input_scales, weights, weight_scales, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, EXPERTS: tl.constexpr, EVEN: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    # With an activation, a tile's even columns are the gate and its odd ones the up projection.
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    OUTPUTS: tl.constexpr = COLUMNS // PARTS
    column_tiles = tl.cdiv(width, OUTPUTS)
    expert, first, end, column_tile = _locate(starts, experts, column_tiles, EXPERTS, ROWS)
    if (first >= end) | (column_tile >= column_tiles):
        return

    # Rows and columns past the edge repeat the last one, so that the loop needs no masks.
    row = tl.minimum(first + tl.arange(0, ROWS), end - 1)
    pair = tl.load(order + row)
    source = (row if ACTIVATION is None else pair // top_k).to(tl.int64)
    lane = tl.arange(0, COLUMNS)
    unit = (expert * PARTS + lane % PARTS) * width + tl.minimum(column_tile * OUTPUTS + lane // PARTS, width - 1)
    inner = tl.arange(0, DEPTH)
    left = inputs + source[:, None] * depth + inner[None, :]
    right = weights + unit[:, None] * depth + inner[None, :]
    steps = tl.cdiv(depth, DEPTH)
    if weight_scales is not None:
        blocks = tl.cdiv(width, GROUP)
        input_scales += source * steps
        weight_scales += (expert * PARTS * blocks + column_tile * OUTPUTS // GROUP) * steps

    # SWAP makes the weights the tall operand: Hopper's fast instruction needs 64 rows, and decode has few tokens.
    total = tl.zeros([COLUMNS, ROWS] if SWAP else [ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        if EVEN:
            a, b = tl.load(left), tl.load(right)
        else:
            inside = (inner < depth - step * DEPTH)[None, :]
            a, b = tl.load(left, inside, 0.0), tl.load(right, inside, 0.0)
        if weight_scales is None:
            if SWAP:
                total = tl.dot(b, a.T, total, input_precision="ieee")
            else:
                total = tl.dot(a, b.T, total, input_precision="ieee")
        else:
            by_row = tl.load(input_scales + step)
            last_part = tl.load(weight_scales + (PARTS - 1) * blocks * steps + step)
            by_column = tl.where(lane % PARTS == 0, tl.load(weight_scales + step), last_part)
            if SWAP:
                total += tl.dot(b, a.T) * (by_column[:, None] * by_row[None, :])
            else:
                total += tl.dot(a, b.T) * (by_row[:, None] * by_column[None, :])
        left += DEPTH
        right += DEPTH

    result = total.T if SWAP else total
    if bias is not None:
        result += tl.load(bias + unit).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS, 2]))
        result = _activate(gate, up, alpha, limit, ACTIVATION)
    target = (pair if ACTIVATION is None else row).to(tl.int64)
    column = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    real = (first + tl.arange(0, ROWS) < end)[:, None] & (column < width)[None, :]
    tl.store(out + target[:, None] * width + column[None, :], result.to(out.dtype.element_ty), real)


def expert_matmul(
    inputs: torch.Tensor,
    scales: torch.Tensor | None,
    projection: Projection,
    activation: Activation | None,
    order: torch.Tensor,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    tile = choose_tile(projection.stacked, len(out), gated=activation is not None)
    launch_matmul(tile, inputs, scales, projection, activation, order, starts, out)


def launch_matmul(
    tile: Tile,
    inputs: torch.Tensor,
    scales: torch.Tensor | None,
    projection: Projection,
    activation: Activation | None,
    order: torch.Tensor,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    pairs, width = out.shape
    experts, units, depth = projection.stacked.shape
    # The host does not know the routing, so it launches the most tiles that any routing could need.
    row_tiles = min(pairs, experts + pairs // tile.rows)
    _matmul[(row_tiles * -(-units // tile.columns),)](
        inputs, scales, projection.stacked, projection.scale, projection.bias, out, order, starts,
        experts, pairs // len(inputs), width, depth,
        activation.alpha if activation else 0.0, activation.limit if activation else 0.0,
        ACTIVATION=activation.kind if activation else None,
        EXPERTS=max(128, 1 << (experts - 1).bit_length()), EVEN=depth % tile.depth == 0, GROUP=BLOCK,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, SWAP=tile.swap,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _combine(outputs, ids, routing, out, width, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    tiles = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        routed = tl.load(ids + pair) >= 0
        weight = tl.where(routed, tl.load(routing + pair).to(tl.float32), 0.0)
        written = column < tl.where(routed, width, 0)
        total += weight * tl.load(outputs + pair * width + column, written, 0.0).to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), column < width)


def combine(outputs: torch.Tensor, ids: torch.Tensor, routing: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), width, columns = ids.shape, outputs.shape[1], 1024
    out = outputs.new_empty(tokens, width)
    _combine[(tokens * -(-width // columns),)](
        outputs, ids.contiguous(), routing.contiguous(), out, width, TOP_K=top_k, COLUMNS=columns
    )
    return out
