"""The experts' matmul for many rows on Hopper, in 16 bits or block-scaled FP8.

One program stays on each multiprocessor and takes tile after tile. Four of its warps fetch operands into a ring of
buffers, and two groups of four multiply 64 rows each, so a tile is stored while the next one's operands arrive.
Triton cannot give warps such roles, so this is in Gluon, its lower level, which the interpreter does not run.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moestack.kernels.expert_parts import activate, curve
from moestack.quant import fp8
from moestack.weights import Projection

ROWS = gl.constexpr(64)  # of a group of warps; a tile has two
HALF = gl.constexpr(128)  # a tile's columns are two halves: gate and up, or else neighbours
STAGES = gl.constexpr(4)


@gluon.jit
def _seek(starts, experts, column_tiles, tile, expert, passed):
    """Moves on to the expert that owns `tile`, or to `experts`. `passed` counts the tiles of those before it."""
    start, end = gl.load(starts + expert), gl.load(starts + expert + 1)
    row_tiles = gl.cdiv(end - start, 2 * ROWS)
    while (tile >= passed + row_tiles * column_tiles) & (expert < experts):
        passed += row_tiles * column_tiles
        expert += 1
        start, end = end, gl.load(starts + gl.minimum(expert + 1, experts))
        row_tiles = gl.cdiv(end - start, 2 * ROWS)
    row_tiles = gl.maximum(row_tiles, 1)
    return expert, passed, start + (tile - passed) % row_tiles * 2 * ROWS, end, (tile - passed) // row_tiles


@gluon.jit
def _sources(order, first, end, top_k, GATHER: gl.constexpr, layout: gl.constexpr):
    """Rows past the expert's last repeat it, so that fetching needs no mask for them."""
    row = gl.minimum(first + gl.arange(0, ROWS, layout), end - 1)
    return gl.load(order + row) // top_k if GATHER else row


@gluon.jit
def _fetch(ring, routes, inputs, weights, width, depth, GATHER: gl.constexpr, PARTS: gl.constexpr):
    left, right, full, empty = ring
    order, starts, experts, top_k = routes
    DEPTH: gl.constexpr = left.shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [4, 1], [1, 0])
    inner = gl.arange(0, DEPTH, gl.SliceLayout(0, layout))[None, :]
    column_tiles, tile, turn = gl.cdiv(width, 2 * HALF // PARTS), gl.program_id(0), 0
    expert, passed, first, end, column_tile = _seek(starts, experts, column_tiles, tile, turn, turn)
    while expert < experts:
        upper = _sources(order, first, end, top_k, GATHER, gl.SliceLayout(1, layout))[:, None] * depth + inner
        lower = _sources(order, first + ROWS, end, top_k, GATHER, gl.SliceLayout(1, layout))[:, None] * depth + inner
        low = expert * PARTS * width + column_tile * (2 * HALF // PARTS)
        high = low + (width if PARTS == 2 else HALF)
        for step in range(gl.cdiv(depth, DEPTH)):
            stage, offset = turn % STAGES, step * DEPTH
            mbarrier.wait(empty.index(stage), turn // STAGES & 1 ^ 1)
            arrival, halves = full.index(stage), right.index(stage)
            mbarrier.expect(arrival, 2 * weights.block_type.nbytes)
            # A copy reads on into the next matrix's rows, whose results are not stored.
            tma.async_copy_global_to_shared(weights, [low, offset], arrival, halves.slice(0, HALF))
            tma.async_copy_global_to_shared(weights, [high, offset], arrival, halves.slice(HALF, HALF))
            inside = inner < depth - offset
            async_copy.async_copy_global_to_shared(left.index(2 * stage), inputs + offset + upper, inside, ".cg")
            if first + ROWS < end:
                rows = left.index(2 * stage + 1)
                async_copy.async_copy_global_to_shared(rows, inputs + offset + lower, inside, ".cg")
            async_copy.mbarrier_arrive(arrival, increment_count=False)
            turn += 1
        tile += gl.num_programs(0)
        expert, passed, first, end, column_tile = _seek(starts, experts, column_tiles, tile, expert, passed)


@gluon.jit
def _product(ring, turn, steps, GROUP: gl.constexpr):
    left, right, full, empty = ring
    total = gl.zeros([ROWS, 2 * HALF], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF, 16]))
    for now in range(turn, turn + steps):
        stage = now % STAGES
        mbarrier.wait(full.index(stage), now // STAGES & 1)
        pending = warpgroup_mma(left.index(2 * stage + GROUP), right.index(stage).permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_wait(1, (pending,))
        mbarrier.arrive(empty.index((now + STAGES - 1) % STAGES), pred=now > turn)
    total = warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index((turn + steps - 1) % STAGES))
    return gl.split(total.reshape(ROWS, 2, HALF).permute(0, 2, 1))


@gluon.jit
def _scaled_product(ring, turn, steps, row_scales, low_scales, high_scales, GROUP: gl.constexpr):
    left, right, full, empty = ring
    layout: gl.constexpr = row_scales.type.layout.parent
    low = gl.zeros([ROWS, HALF], gl.float32, layout)
    high, unused = low, low
    by_row, by_low, by_high = gl.load(row_scales), gl.load(low_scales), gl.load(high_scales)
    for step in range(steps):
        stage = (turn + step) % STAGES
        low_factor, high_factor = by_row * by_low, by_row * by_high
        ahead = gl.minimum(step + 1, steps - 1)
        by_row, by_low, by_high = gl.load(row_scales + ahead), gl.load(low_scales + ahead), gl.load(high_scales + ahead)
        mbarrier.wait(full.index(stage), (turn + step) // STAGES & 1)
        rows, halves = left.index(2 * stage + GROUP), right.index(stage)
        low += warpgroup_mma(rows, halves.slice(0, HALF).permute((1, 0)), unused, use_acc=False) * low_factor[:, None]
        part = warpgroup_mma(rows, halves.slice(HALF, HALF).permute((1, 0)), unused, use_acc=False)
        mbarrier.arrive(empty.index(stage))
        high += part * high_factor[:, None]
    return low, high


@gluon.jit
def _biased(half, bias, matrix, start, width):
    if bias is not None:
        unit = gl.minimum(start + gl.arange(0, HALF, gl.SliceLayout(0, half.type.layout)), width - 1)
        half += gl.load(bias + matrix * width + unit).to(gl.float32)[None, :]
    return half


@gluon.jit
def _store(half, out, target, real, start, width):
    layout: gl.constexpr = target.type.layout.parent
    column = start + gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    values = gl.convert_layout(half.to(out.dtype.element_ty), layout)
    gl.store(out + target.to(gl.int64)[:, None] * width + column, values, real[:, None] & (column < width))


@gluon.jit
def _multiply(
    ring, routes, scales, bias, out, width, depth, alpha, limit,
    ACTIVATION: gl.constexpr, PARTS: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    left, _, full, empty = ring
    input_scales, weight_scales = scales
    order, starts, experts, top_k = routes
    OUTPUTS: gl.constexpr = 2 * HALF // PARTS
    stored: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    steps, column_tiles, tile, turn = gl.cdiv(depth, left.shape[2]), gl.cdiv(width, OUTPUTS), gl.program_id(0), 0
    expert, passed, first, end, column_tile = _seek(starts, experts, column_tiles, tile, turn, turn)
    while expert < experts:
        first += GROUP * ROWS
        if first < end:
            row = first + gl.arange(0, ROWS, stored)
            target = gl.load(order + row, row < end, 0) if ACTIVATION is None else row
            low_start, low_part = column_tile * OUTPUTS, expert * PARTS
            high_start, high_part = low_start + (OUTPUTS - HALF), low_part + (PARTS - 1)
            if not left.dtype.is_fp8():
                low, high = _product(ring, turn, steps, GROUP)
            else:
                summed: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32]))
                blocks = gl.cdiv(width, HALF)
                low, high = _scaled_product(
                    ring, turn, steps,
                    input_scales + _sources(order, first, end, top_k, ACTIVATION is not None, summed) * steps,
                    weight_scales + (low_part * blocks + low_start // HALF) * steps,
                    weight_scales + (high_part * blocks + gl.minimum(high_start // HALF, blocks - 1)) * steps,
                    GROUP,
                )  # fmt: skip
            low = _biased(low, bias, low_part, low_start, width)
            high = _biased(high, bias, high_part, high_start, width)
            if PARTS == 2:
                _store(activate(low, high, alpha, limit, ACTIVATION), out, target, row < end, low_start, width)
            else:
                _store(curve(low, ACTIVATION), out, target, row < end, low_start, width)
                _store(curve(high, ACTIVATION), out, target, row < end, high_start, width)
        else:  # the tile has no rows for this group, which only frees the buffers
            for now in range(turn, turn + steps):
                mbarrier.wait(full.index(now % STAGES), now // STAGES & 1)
                mbarrier.arrive(empty.index(now % STAGES))
        turn += steps
        tile += gl.num_programs(0)
        expert, passed, first, end, column_tile = _seek(starts, experts, column_tiles, tile, expert, passed)


@gluon.jit(do_not_specialize=["experts", "top_k"])
def _matmul(
    inputs, weights, input_scales, weight_scales, bias, out, order, starts,
    experts, top_k, width, depth, alpha, limit, ACTIVATION: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = inputs.dtype.element_ty
    DEPTH: gl.constexpr = 1024 // dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)
    left = gl.allocate_shared_memory(dtype, [2 * STAGES, ROWS, DEPTH], layout)
    right = gl.allocate_shared_memory(dtype, [STAGES, 2 * HALF, DEPTH], layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1 + 4 * 32)  # the weights' copy, and each thread that fetches rows
        mbarrier.init(empty.index(stage), 2)
    ring, routes, scales = (left, right, full, empty), (order, starts, experts, top_k), (input_scales, weight_scales)
    gl.warp_specialize(
        [
            (_multiply, (ring, routes, scales, bias, out, width, depth, alpha, limit, ACTIVATION, PARTS, 0)),
            (_multiply, (ring, routes, scales, bias, out, width, depth, alpha, limit, ACTIVATION, PARTS, 1)),
            (_fetch, (ring, routes, inputs, weights, width, depth, ACTIVATION is not None, PARTS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


def takes(inputs: torch.Tensor, projection: Projection) -> bool:
    """Its offsets have 32 bits, and its copies need whole and aligned pieces of 16 bytes."""
    aligned = inputs.shape[1] % 16 == inputs.data_ptr() % 16 == projection.stacked.data_ptr() % 16 == 0
    return aligned and projection.format in (None, fp8.FORMAT) and inputs.itemsize <= 2 and inputs.numel() < 2**31


def launch(
    inputs: torch.Tensor, scales: torch.Tensor | None, projection: Projection, *shared: Any, **options: Any
) -> None:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * inputs.itemsize, rank=2)
    weights = TensorDescriptor.from_tensor(
        projection.stacked.flatten(0, 1), [HALF.value, 128 // inputs.itemsize], layout
    )
    _matmul[(torch.cuda.get_device_properties(inputs.device).multi_processor_count,)](
        inputs, weights, scales, projection.scale, *shared, **options, num_warps=4, maxnreg=168
    )
