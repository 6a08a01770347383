"""The experts' matmul over packed weights, which it decodes a tile at a time, in registers."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from moestack.kernels.expert_parts import dot_and_wait, finish, load, locate, rows_of, steps_of
from moestack.kernels.launching import follow
from moestack.kernels.tiles import Tile
from moestack.weights import Projection


def packed_operands(
    tile: Tile, inputs: torch.Tensor, scales: torch.Tensor | None, projection: Projection
) -> tuple[list[Any], dict[str, Any]]:
    """The first arguments of `packed_matmul`, and those that describe the format."""
    weight_format, scale = projection.format, projection.scale
    assert weight_format is not None
    assert scale is not None
    height, group = weight_format.block
    beside = scale, projection.zero, projection.global_scale, projection.groups
    return [inputs, projection.stacked, scales, *beside], {
        "row_bytes": projection.stacked.shape[2],
        "scale_rows": scale.shape[2],
        "scale_columns": scale.shape[3],
        "CODES": weight_format.codes,
        "PER_BYTE": weight_format.per_byte,
        "POWER_SCALES": weight_format.power_scales,
        "DIVIDES": weight_format.divides,
        "HEIGHT": height or 1 << 30,
        "GROUP": group,
        "RUN": 1 if projection.groups is not None else math.gcd(group or 0, tile.depth),
    }


@triton.jit
def _halves(words, dtype: tl.constexpr):
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _values(stored, CODES: tl.constexpr, dtype: tl.constexpr):
    """The codes' values, exactly. A byte's two 4-bit codes are made into 16-bit floats in one 32-bit word."""
    if CODES == "fp4" or CODES == "int4":
        BRAIN: tl.constexpr = dtype == tl.bfloat16
        half: tl.constexpr = tl.bfloat16 if BRAIN else tl.float16
        words = stored.to(tl.uint32) * 0x1001 & 0x000F000F
        if CODES == "int4":  # the mantissa of a number whose step is 1
            values = _halves(words | (0x43004300 if BRAIN else 0x64006400), half)
            values -= tl.full([], 128.0 if BRAIN else 1024.0, half)
        elif BRAIN:  # the sign, and the lowest bits of the exponent
            values = _halves(words * 0x1040 & 0x81C081C0, half) * tl.full([], 2.0**126, half)
        else:
            values = _halves((words << 9 & 0x0E000E00) | (words << 12 & 0x80008000), half) * tl.full([], 2.0**14, half)
        values = values.to(dtype)
    else:
        values = stored.to(tl.float32).to(dtype)
    return values


@triton.jit
def _blocks(scales, zeros, groups, step, depth, DEPTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr):
    """The scale and zero point of each run of a step's inputs. Past the edge, they are those of the last input."""
    first = tl.minimum(step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN, depth - 1)[None, :]
    if groups is not None:
        block = tl.load(groups + first)
    elif GROUP is None:
        block = first * 0
    else:
        block = first // GROUP
    return tl.load(scales + block), 0 if zeros is None else tl.load(zeros + block)


@triton.jit
def scaled(result, global_scales, matrix, input_scales, source, bias, unit, DIVIDES: tl.constexpr):
    """With the scales that wait until after the product, and the bias."""
    if global_scales is not None:
        global_scale = tl.load(global_scales + matrix)
        result *= (1 / global_scale if DIVIDES else global_scale)[None, :]
    if input_scales is not None:
        result *= tl.load(input_scales + source)[:, None]
    if bias is not None:
        result += tl.load(bias + unit).to(tl.float32)[None, :]
    return result


@triton.jit(do_not_specialize=["experts", "top_k", "scale_rows"])
def packed_matmul(
    inputs, weights, input_scales, scales, zeros, global_scales, groups, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit, row_bytes, scale_rows, scale_columns,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr,
    CODES: tl.constexpr, PER_BYTE: tl.constexpr, POWER_SCALES: tl.constexpr, DIVIDES: tl.constexpr,
    HEIGHT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    # Scales that differ along a row are applied before the product, and all others after it.
    # A run is as many neighbouring inputs of a step as always share a scale.
    tl.static_assert(SWAP, "only the first operand of Hopper's fast instruction can come from registers")
    OUTPUTS: tl.constexpr = COLUMNS // PARTS
    BYTES: tl.constexpr = DEPTH // PER_BYTE
    follow(HOPPER)
    column_tiles = tl.cdiv(width, OUTPUTS)
    expert, first, end, column_tile = locate(order, starts, experts, column_tiles, EXPERTS, ROWS)
    if (first >= end) | (column_tile >= column_tiles):
        return

    source, target, real = rows_of(order, first, end, top_k, ACTIVATION, ROWS)
    lane, inner, byte = tl.arange(0, COLUMNS), tl.arange(0, DEPTH), tl.arange(0, BYTES)
    matrix = expert * PARTS + lane % PARTS
    output = tl.minimum(column_tile * OUTPUTS + lane // PARTS, width - 1)
    left = inputs + source[:, None] * depth + inner[None, :]
    right = weights + (matrix * width + output)[:, None] * row_bytes + byte[None, :]
    scale_row = (matrix * scale_rows + output // HEIGHT) * scale_columns
    row_scales = scales + scale_row[:, None]
    row_zeros = None if zeros is None else zeros + scale_row[:, None]
    row_groups = None if groups is None else groups + matrix[:, None] * depth

    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    scale, zero = _blocks(row_scales, row_zeros, row_groups, 0, depth, DEPTH, GROUP, RUN)
    for step in range(steps_of(depth, DEPTH)):
        a = load(left, (inner < depth - step * DEPTH)[None, :], EVEN)
        stored = load(right, (byte < row_bytes - step * BYTES)[None, :], EVEN)
        if inputs.dtype.element_ty.is_fp8():
            total = tl.dot(stored, a.T, total, max_num_imprecise_acc=DEPTH)
        else:
            values = tl.reshape(_values(stored, CODES, a.dtype), [COLUMNS, DEPTH // RUN, RUN])
            if zeros is not None:
                values -= zero.to(tl.float32).to(a.dtype)[:, :, None]
            elif CODES == "int4" or CODES == "int8":
                values -= tl.full([], 8.0 if CODES == "int4" else 128.0, a.dtype)
            if GROUP is not None:
                factor = (
                    (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) if POWER_SCALES else scale.to(tl.float32)
                )
                if PER_BYTE == 1:  # such codes are large, so their scales can be too small for float16
                    values = (values * factor[:, :, None]).to(a.dtype)
                else:
                    values *= factor.to(a.dtype)[:, :, None]
                # Triton fetches the operands early, but not their scales.
                scale, zero = _blocks(row_scales, row_zeros, row_groups, step + 1, depth, DEPTH, GROUP, RUN)
            total = dot_and_wait(tl.reshape(values, [COLUMNS, DEPTH]), a.T, total, HOPPER)
        left += DEPTH
        right += BYTES

    result = total.T
    if GROUP is None:
        result *= tl.load(scales + scale_row).to(tl.float32)[None, :]
    result = scaled(result, global_scales, matrix, input_scales, source, bias, matrix * width + output, DIVIDES)
    finish(result, out, target, real, column_tile, width, alpha, limit, ACTIVATION, PARTS)
