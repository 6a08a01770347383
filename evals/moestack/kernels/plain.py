"""The experts' matmul over weights in the model's dtype."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moestack.kernels.expert_parts import finish, load, locate, rows_of, steps_of
from moestack.kernels.launching import follow, release
from moestack.kernels.tiles import Tile


def plain_operands(tile: Tile, inputs: torch.Tensor, weights: torch.Tensor, parts: int, *, gathers: bool) -> list[Any]:
    """The first arguments of `plain_matmul`. TMA cannot gather rows, but it can interleave the gate with up."""
    if not tile.tma:
        return [inputs, None, weights]
    by_output = weights.unflatten(1, (parts, -1)).transpose(1, 2)
    return [
        inputs,
        None if gathers else TensorDescriptor.from_tensor(inputs, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(by_output, [1, tile.columns // parts, parts, tile.depth]),
    ]


@triton.jit
def _multiply(
    inputs, copied_inputs, weights, bias, out, order, expert, first, end, column_tile,
    top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = COLUMNS // PARTS
    source, target, real = rows_of(order, first, end, top_k, ACTIVATION, ROWS)
    lane, inner = tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    unit = (expert * PARTS + lane % PARTS) * width + tl.minimum(column_tile * OUTPUTS + lane // PARTS, width - 1)
    left = inputs + source[:, None] * depth + inner[None, :]
    if not TMA:
        right = weights + unit[:, None] * depth + inner[None, :]

    # SWAP makes the weights the tall operand: Hopper's fast instruction needs 64 rows, and decode has few tokens.
    total = tl.zeros([COLUMNS, ROWS] if SWAP else [ROWS, COLUMNS], tl.float32)
    for step in range(steps_of(depth, DEPTH)):
        inside = (inner < depth - step * DEPTH)[None, :]
        if copied_inputs is None:
            a = load(left, inside, EVEN)
            left += DEPTH
        else:
            a = copied_inputs.load([first, step * DEPTH])
        if TMA:
            b = weights.load([expert.to(tl.int32), column_tile * OUTPUTS, 0, step * DEPTH]).reshape(COLUMNS, DEPTH)
        else:
            b = load(right, inside, EVEN)
            right += DEPTH
        total = tl.dot(b if SWAP else a, a.T if SWAP else b.T, total, input_precision="ieee")
    release(HOPPER)

    result = total.T if SWAP else total
    if bias is not None:
        result += tl.load(bias + unit).to(tl.float32)[None, :]
    finish(result, out, target, real, column_tile, width, alpha, limit, ACTIVATION, PARTS)


@triton.jit(do_not_specialize=["experts", "top_k"])
def plain_matmul(
    inputs, copied_inputs, weights, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr, TMA: tl.constexpr,
    TAIL: tl.constexpr,
):  # fmt: skip
    tl.static_assert(not (SWAP and TMA), "the weights would pass through registers; see `awaited`")
    follow(HOPPER)
    column_tiles = tl.cdiv(width, COLUMNS // PARTS)
    expert, first, end, column_tile = locate(order, starts, experts, column_tiles, EXPERTS, ROWS)
    if (first >= end) | (column_tile >= column_tiles):
        return
    if TAIL > 0 and end - first <= TAIL:
        _multiply(
            inputs, None, weights, bias, out, order, expert, first, end, column_tile,
            top_k, width, depth, alpha, limit, ACTIVATION, PARTS, EVEN, HOPPER, TAIL, COLUMNS, DEPTH, SWAP, TMA,
        )  # fmt: skip
    else:
        _multiply(
            inputs, copied_inputs, weights, bias, out, order, expert, first, end, column_tile,
            top_k, width, depth, alpha, limit, ACTIVATION, PARTS, EVEN, HOPPER, ROWS, COLUMNS, DEPTH, SWAP, TMA,
        )  # fmt: skip
