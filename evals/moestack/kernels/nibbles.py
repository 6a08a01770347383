"""The experts' matmul over 4-bit weights with scales along their rows, decoded eight at a time from 32-bit words.

A word's nibbles `j` and `j + 4` become a pair of 16-bit floats with one mask, and a thread reads four words at once.
That is not the order of inputs that the matrix instruction expects, so the inputs are first shuffled to match.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from moestack.kernels.expert_parts import dot_and_wait, finish, load, locate, rows_of, steps_of
from moestack.kernels.launching import chained, follow, release
from moestack.kernels.packed import scaled
from moestack.weights import Projection

STEP = 128  # inputs: four threads' four words
_STEP = tl.constexpr(STEP)
_SHUFFLED_AT_ONCE = 32  # steps


def takes(dtype: torch.dtype, projection: Projection) -> bool:
    weight_format = projection.format
    if weight_format is None or weight_format.per_byte != 2 or projection.groups is not None or dtype.itemsize != 2:
        return False
    height, group = weight_format.block
    return height == 1 and group in (16, 32, 64, 128) and projection.shape[2] % 32 == 0


def nibble_operands(
    inputs: torch.Tensor, scales: torch.Tensor | None, projection: Projection
) -> tuple[list[Any], dict[str, Any]]:
    """The first arguments of `nibble_matmul`, and those that describe the format."""
    weight_format, (rows, depth) = projection.format, inputs.shape
    assert weight_format is not None
    steps = rows * -(-depth // STEP)
    shuffled = inputs.new_empty(steps, STEP)
    _shuffle[(-(-steps // _SHUFFLED_AT_ONCE),)](
        inputs, shuffled, steps, depth, STEPS=_SHUFFLED_AT_ONCE, **chained(inputs.device)
    )
    words, beside = projection.stacked.view(torch.int32), (projection.scale, projection.zero, projection.global_scale)
    return [shuffled, words, scales, *beside], {
        "CODES": weight_format.codes,
        "POWER_SCALES": weight_format.power_scales,
        "DIVIDES": weight_format.divides,
        "GROUP": weight_format.block[1],
    }


@triton.jit(do_not_specialize=["steps"])
def _shuffle(inputs, out, steps, depth, STEPS: tl.constexpr, HOPPER: tl.constexpr):
    """It also pads each row with zeros to whole steps."""
    follow(HOPPER)
    release(HOPPER)
    step, inner = (tl.program_id(0) * STEPS + tl.arange(0, STEPS))[:, None], tl.arange(0, _STEP)[None, :]
    row, column = step // tl.cdiv(depth, _STEP), step % tl.cdiv(depth, _STEP) * _STEP + inner
    values = tl.load(inputs + row.to(tl.int64) * depth + column, (step < steps) & (column < depth), 0.0)
    values = values.reshape(STEPS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3)  # to word, nibble, thread and half
    tl.store(out + step.to(tl.int64) * _STEP + inner, values.reshape(STEPS, _STEP), step < steps)


@triton.jit
def _pairs(words, NIBBLE: tl.constexpr, CODES: tl.constexpr, dtype: tl.constexpr):
    """Each word's nibbles NIBBLE and NIBBLE + 4, as the bits of two floats."""
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    if CODES == "int4":  # the mantissa of a number whose step is 1
        bits = words >> 4 * NIBBLE & 0x000F000F | (0x43004300 if BRAIN else 0x64006400)
    elif BRAIN:  # the sign, and the lowest bits of the exponent
        ODD: tl.constexpr = 4 * (NIBBLE % 2)
        bits = (words >> 8 * (NIBBLE // 2) & 0x000F000F << ODD) * (0x1040 >> ODD) & 0x81C081C0
    else:
        bits = ((words >> 4 * NIBBLE) << 9 & 0x0E000E00) | ((words >> 4 * NIBBLE) << 12 & 0x80008000)
    return bits


@triton.jit
def _times(values, factors):
    """Left to itself, the compiler pairs the wrong bfloat16 numbers, and spends more on moving them than on this."""
    if values.dtype == tl.bfloat16:
        PRODUCT: tl.constexpr = "{.reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zeros;}"
        values = tl.inline_asm_elementwise(PRODUCT, "=r,r,r", [values, factors], tl.bfloat16, is_pure=True, pack=2)
    else:
        values *= factors
    return values


@triton.jit
def _decoded(words, scale, zero, CODES: tl.constexpr, POWER_SCALES: tl.constexpr, dtype: tl.constexpr):
    COLUMNS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = scale.shape[1]
    words = words.to(tl.uint32, bitcast=True)
    even = tl.join(_pairs(words, 0, CODES, dtype), _pairs(words, 2, CODES, dtype))
    bits = tl.join(even, tl.join(_pairs(words, 1, CODES, dtype), _pairs(words, 3, CODES, dtype)))
    values = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    values = values.reshape(COLUMNS, RUNS, _STEP // RUNS)
    factor = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) if POWER_SCALES else scale.to(tl.float32)
    if CODES == "int4":
        values -= (zero.to(tl.float32) + (128.0 if dtype == tl.bfloat16 else 1024.0)).to(dtype)[:, :, None]
    elif dtype == tl.bfloat16:
        factor *= 2.0**100  # of the 2^126 that the values lack; all of it could overflow
    else:
        values *= tl.full([], 2.0**14, dtype)
    values = _times(values, factor.to(dtype)[:, :, None])
    return values.reshape(COLUMNS, 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(COLUMNS, _STEP)


@triton.jit
def _blocks(scales, zeros, step, depth, GROUP: tl.constexpr):
    """The scales and zero points of a step. With a clamp in place of the mask, the loads would not coalesce."""
    block = step * (_STEP // GROUP) + tl.arange(0, _STEP // GROUP)[None, :]
    inside = block < tl.cdiv(depth, GROUP)
    zero = tl.full([1, 1], 8, tl.int32) if zeros is None else tl.load(zeros + block, inside, 0)
    return tl.load(scales + block, inside, 0.0), zero


@triton.jit
def _multiply(
    inputs, words, input_scales, scales, zeros, global_scales, bias, out, order, expert, first, end, column_tile,
    top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CODES: tl.constexpr, POWER_SCALES: tl.constexpr, DIVIDES: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = inputs.dtype.element_ty
    source, target, real = rows_of(order, first, end, top_k, ACTIVATION, ROWS)
    lane, word, steps = tl.arange(0, COLUMNS), tl.arange(0, _STEP // 8)[None, :], steps_of(depth, _STEP)
    matrix = expert * PARTS + lane % PARTS
    unit = matrix * width + tl.minimum(column_tile * (COLUMNS // PARTS) + lane // PARTS, width - 1)
    left = inputs + source[:, None] * steps * _STEP + tl.arange(0, _STEP)[None, :]
    row_words = depth // 32 * 4  # so that the compiler sees it to be a multiple of 4
    right = words + unit[:, None] * row_words + word
    scales += unit[:, None] * tl.cdiv(depth, GROUP)
    row_zeros = None if zeros is None else zeros + unit[:, None] * tl.cdiv(depth, GROUP)

    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(steps):
        scale, zero = _blocks(scales, row_zeros, step, depth, GROUP)
        stored = load(right + step * (_STEP // 8), word < row_words - step * (_STEP // 8), EVEN)
        values = _decoded(stored, scale, zero, CODES, POWER_SCALES, dtype)
        total = dot_and_wait(values, tl.load(left + step * _STEP).T, total, HOPPER)
    release(HOPPER)

    result = total.T * (2.0**26 if CODES == "fp4" and dtype == tl.bfloat16 else 1.0)
    result = scaled(result, global_scales, matrix, input_scales, source, bias, unit, DIVIDES)
    finish(result, out, target, real, column_tile, width, alpha, limit, ACTIVATION, PARTS)


@triton.jit(do_not_specialize=["experts", "top_k"])
def nibble_matmul(
    inputs, words, input_scales, scales, zeros, global_scales, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr, EVEN: tl.constexpr, HOPPER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr, TAIL: tl.constexpr,
    CODES: tl.constexpr, POWER_SCALES: tl.constexpr, DIVIDES: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    tl.static_assert(SWAP and DEPTH == _STEP)
    follow(HOPPER)
    column_tiles = tl.cdiv(width, COLUMNS // PARTS)
    expert, first, end, column_tile = locate(order, starts, experts, column_tiles, EXPERTS, ROWS)
    if (first >= end) | (column_tile >= column_tiles):
        return
    if TAIL > 0 and end - first <= TAIL:
        _multiply(
            inputs, words, input_scales, scales, zeros, global_scales, bias, out, order, expert, first, end,
            column_tile, top_k, width, depth, alpha, limit,
            ACTIVATION, PARTS, EVEN, HOPPER, TAIL, COLUMNS, CODES, POWER_SCALES, DIVIDES, GROUP,
        )  # fmt: skip
    else:
        _multiply(
            inputs, words, input_scales, scales, zeros, global_scales, bias, out, order, expert, first, end,
            column_tile, top_k, width, depth, alpha, limit,
            ACTIVATION, PARTS, EVEN, HOPPER, ROWS, COLUMNS, CODES, POWER_SCALES, DIVIDES, GROUP,
        )  # fmt: skip
