"""What the experts' matmuls share, in every precision."""

import triton
import triton.language as tl


@triton.jit
def load(places, inside, EVEN: tl.constexpr):
    return tl.load(places) if EVEN else tl.load(places, inside, 0.0)


@triton.jit
def steps_of(depth, DEPTH: tl.constexpr):
    """At least one: a path around the loop makes the assembler wait for each matrix instruction in turn."""
    return tl.maximum(tl.cdiv(depth, DEPTH), 1)


@triton.jit
def awaited(total, HOPPER: tl.constexpr):
    """The result of a product whose first operand is in registers.

    Triton would leave it running into the loop's next step, which overwrites those registers (triton#9433).
    It waits only for a result that is used, so this one goes through an empty instruction.
    """
    if HOPPER:
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def dot_and_wait(decoded, other, total, HOPPER: tl.constexpr):
    return awaited(tl.dot(decoded, other, total, input_precision="ieee"), HOPPER)


@triton.jit
def _sigmoid(values):
    """Within a few float32 roundings, in a third of the instructions that a division takes."""
    root = tl.rsqrt(1 + tl.exp2(values * -1.4426950408889634))
    return root * root


@triton.jit
def curve(values, KIND: tl.constexpr):
    if KIND == "silu":
        values = values * _sigmoid(values)
    elif KIND == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        values = values * _sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif KIND == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif KIND == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    return values


@triton.jit
def activate(gate, up, alpha, limit, KIND: tl.constexpr):
    if KIND == "clamped":
        gate = tl.minimum(gate, limit)
        activated = gate * _sigmoid(alpha * gate) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    elif KIND == "clamp_silu":
        activated = curve(tl.minimum(gate, limit), "silu") * tl.minimum(tl.maximum(up, -limit), limit)
    elif KIND == "silu_clamp":
        activated = tl.minimum(curve(gate, "silu"), limit) * tl.minimum(tl.maximum(up, -limit), limit)
    else:
        activated = curve(gate, KIND) * up
    return activated


@triton.jit
def finish(result, out, target, real, column_tile, width, alpha, limit, KIND: tl.constexpr, PARTS: tl.constexpr):
    """Activates a tile and stores its `real` rows. With two parts, even columns are the gate and odd ones up."""
    ROWS: tl.constexpr = result.shape[0]
    OUTPUTS: tl.constexpr = result.shape[1] // PARTS
    column = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    inside = real[:, None] & (column < width)[None, :]
    places = out + target.to(tl.int64)[:, None] * width + column[None, :]
    if PARTS == 1:
        result = curve(result, KIND)
    else:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS, 2]))
        if KIND == "custom":  # rows are twice as wide, and hold both as they are
            places += target.to(tl.int64)[:, None] * width
            tl.store(places + width, up.to(out.dtype.element_ty), inside)
            result = gate
        else:
            result = activate(gate, up, alpha, limit, KIND)
    tl.store(places, result.to(out.dtype.element_ty), inside)


@triton.jit
def locate(order, starts, experts, column_tiles, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, first and last row, and column tile. Neighbours share weights, for the L2 cache."""
    if order is None:
        first, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
        expert = tl.load(starts + first)
        end = first + ((expert >= 0) & (expert < experts)).to(tl.int32)
    else:
        expert, first, end, column_tile = _search(starts, experts, column_tiles, EXPERTS, ROWS)
    return expert.to(tl.int64), first, end, column_tile


@triton.jit
def _search(starts, experts, column_tiles, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    every = tl.arange(0, EXPERTS)
    counts = tl.load(starts + every + 1, every < experts, 0) - tl.load(starts + every, every < experts, 0)
    programs = tl.cdiv(counts, ROWS) * column_tiles
    earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.minimum(tl.sum(earlier.to(tl.int32)), experts - 1)
    local = tl.program_id(0) - tl.sum(tl.where(earlier & (every < expert), programs, 0))
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    row_tiles = tl.maximum(tl.cdiv(end - start, ROWS), 1)
    return expert, start + local % row_tiles * ROWS, end, local // row_tiles


@triton.jit
def rows_of(order, first, end, top_k, ACTIVATION: tl.constexpr, ROWS: tl.constexpr):
    """A tile's rows of the inputs and of the outputs, and which are real.

    Those past the expert's last repeat it, so that the loop needs no masks.
    """
    row = tl.minimum(first + tl.arange(0, ROWS), end - 1)
    pair = row if order is None else tl.load(order + row)
    source, target = row if ACTIVATION is None else pair // top_k, pair if ACTIVATION is None else row
    return source.to(tl.int64), target, first + tl.arange(0, ROWS) < end
