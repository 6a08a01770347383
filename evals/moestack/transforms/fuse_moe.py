"""`fuse_moe`: stacks one rank's share of a layer's experts, a matrix at a time, quantising on the way."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from moestack.config import StackConfig
from moestack.loading.checkpoint import Matrix
from moestack.moe.weights import BLOCK, FP8, Projection
from moestack.twins.fp8 import quantize

_ALIGNMENT = 16  # columns


class Shard(NamedTuple):
    experts: range
    columns: range  # of each expert's width


def shard_of(config: StackConfig, rank: int, experts: int, width: int) -> Shard:
    """As even as it can be. With more ranks than experts or blocks, some get nothing."""
    group, part = divmod(rank, config.width_slices)
    unit = BLOCK if config.quant_algo else _ALIGNMENT  # cutting an FP8 block would change its scale
    units = _share(-(-width // unit), config.width_slices, part)
    columns = range(min(width, units.start * unit), min(width, units.stop * unit))
    return Shard(_share(experts, config.expert_groups, group) if columns else range(0), columns)


def _share(count: int, parts: int, index: int) -> range:
    each, extra = divmod(count, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


def stack_experts(
    read: Callable[[int], list[Matrix]], shard: Shard, config: StackConfig, device: torch.device
) -> tuple[Projection, Projection]:
    gate, _, _ = read(0)
    count, width, size = len(shard.experts), len(shard.columns), gate.weight.shape[1]
    gate_up = _allocate(count, 2, width, size, config, device, biased=gate.bias is not None)
    down = _allocate(count, 1, size, width, config, device, biased=gate.bias is not None)
    columns = slice(shard.columns.start, shard.columns.stop)
    blocks = slice(columns.start // BLOCK, -(-columns.stop // BLOCK))
    for local, expert in enumerate(shard.experts):
        *rising, (weight, scale, bias) = read(expert)
        for part, matrix in enumerate(rising):
            cut = [None if t is None else t[rows] for t, rows in zip(matrix[1:], (blocks, columns), strict=True)]
            _place(Matrix(matrix.weight[columns], *cut), gate_up, local, part, config)
        # Ranks' outputs are summed, so only the first slice of an expert adds its bias.
        bias = bias if columns.start == 0 else None
        _place(Matrix(weight[:, columns], None if scale is None else scale[:, blocks], bias), down, local, 0, config)
    return gate_up, down


def _allocate(
    count: int, parts: int, rows: int, depth: int, config: StackConfig, device: torch.device, *, biased: bool
) -> Projection:
    dtype = getattr(torch, config.dtype)
    shape, stored = (parts * rows, depth), FP8 if config.quant_algo else dtype
    with device:
        apart = [] if config.transforms.fuse_moe.enabled else [torch.empty(shape, dtype=stored) for _ in range(count)]
        return Projection(
            weight=apart or torch.empty(count, *shape, dtype=stored),
            bias=torch.zeros(count, parts * rows, dtype=dtype) if biased else None,
            scale=torch.empty(count, parts, -(-rows // BLOCK), -(-depth // BLOCK)) if config.quant_algo else None,
        )


def _place(matrix: Matrix, projection: Projection, expert: int, part: int, config: StackConfig) -> None:
    weight, scale, bias = matrix
    rows = slice(part * len(weight), (part + 1) * len(weight))
    target = projection.weight[expert][rows]
    if projection.scale is not None:
        if scale is None:
            weight, scale = quantize(weight.to(target.device, getattr(torch, config.dtype)))
        projection.scale[expert, part] = scale
    target.copy_(weight)
    if projection.bias is not None and bias is not None:
        projection.bias[expert, rows] = bias
