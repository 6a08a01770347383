"""The experts' two matmuls, and the weighted sum of their outputs."""

from typing import Any

import torch
import triton
import triton.language as tl

from moestack.activation import Activation
from moestack.kernels import nibbles
from moestack.kernels.fp8 import scaled_matmul, tma_operands
from moestack.kernels.launching import chained, follow, is_hopper
from moestack.kernels.packed import packed_matmul, packed_operands
from moestack.kernels.plain import plain_matmul, plain_operands
from moestack.kernels.tiles import Tile, choose_tile, packed_tile
from moestack.quant import fp8
from moestack.weights import Projection

# Gluon changes with each release of Triton, and the persistent kernel has run only on this one.
KNOWN_GLUON = triton.__version__.startswith("3.6.")


def expert_matmul(
    inputs: torch.Tensor,
    scales: torch.Tensor | None,
    projection: Projection,
    activation: Activation | None,
    order: torch.Tensor | None,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    if projection.format in (None, fp8.FORMAT) or (is_hopper(out.device) and nibbles.takes(inputs.dtype, projection)):
        tile = choose_tile(projection, len(out), gated=activation is not None)
    else:
        tile = packed_tile(projection, out)
    launch_matmul(tile, inputs, scales, projection, activation, order, starts, out)


def launch_matmul(
    tile: Tile,
    inputs: torch.Tensor,
    scales: torch.Tensor | None,
    projection: Projection,
    activation: Activation | None,
    order: torch.Tensor | None,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    pairs, width = out.shape
    experts, units, depth = projection.shape
    custom = activation.function if activation else None
    target, parts = out.new_empty(pairs, units) if custom else out, units // width
    alpha, limit = (activation.alpha, activation.limit) if activation else (0.0, 0.0)
    shared = projection.bias, target, order, starts, experts, pairs // len(inputs), width, depth, alpha, limit
    options: dict[str, Any] = {"ACTIVATION": activation.kind if activation else None, "PARTS": parts}
    if tile.persistent and KNOWN_GLUON and order is not None and not custom:
        from moestack.kernels import persistent

        if persistent.takes(inputs, projection):
            persistent.launch(inputs, scales, projection, *shared, **options)
            return
    gathers = activation is not None
    if projection.format is None:
        kernel, operands = plain_matmul, plain_operands(tile, inputs, projection.stacked, parts, gathers=gathers)
        options |= {"TMA": tile.tma, "TAIL": tile.tail}
    elif projection.format == fp8.FORMAT:
        matrices = tma_operands(tile, inputs, projection.stacked, gated=gathers) if tile.tma else None
        kernel, operands = scaled_matmul, [*(matrices or (inputs, projection.stacked)), scales, projection.scale]
        options |= {"TMA": tile.tma}
    elif tile.depth == nibbles.STEP and nibbles.takes(inputs.dtype, projection):
        kernel, (operands, described) = nibbles.nibble_matmul, nibbles.nibble_operands(inputs, scales, projection)
        options |= described | {"TAIL": tile.tail}
    else:
        kernel, (operands, described) = packed_matmul, packed_operands(tile, inputs, scales, projection)
        options |= described
    # The host does not know the experts' loads, so it launches the most tiles that any could need.
    row_tiles = pairs if order is None else min(pairs, experts + pairs // tile.rows)
    kernel[(row_tiles * -(-units // tile.columns),)](
        *operands, *shared, EXPERTS=max(128, 1 << (experts - 1).bit_length()), EVEN=depth % tile.depth == 0,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, SWAP=tile.swap, **options, **chained(out.device),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if custom:
        out.copy_(custom(target))


@triton.jit
def _combine(outputs, ids, topk_weights, out, width, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr):
    follow(HOPPER)
    tiles = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        routed = tl.load(ids + pair) >= 0
        weight = tl.where(routed, tl.load(topk_weights + pair).to(tl.float32), 0.0)
        written = column < tl.where(routed, width, 0)
        total += weight * tl.load(outputs + pair * width + column, written, 0.0).to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), column < width)


def combine(outputs: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), width, columns = ids.shape, outputs.shape[1], 1024
    out = outputs.new_empty(tokens, width)
    _combine[(tokens * -(-width // columns),)](
        outputs, ids.contiguous(), topk_weights.contiguous(), out, width,
        TOP_K=top_k, COLUMNS=columns, **chained(out.device),
    )  # fmt: skip
    return out
