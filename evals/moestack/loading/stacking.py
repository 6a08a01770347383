"""`fuse_moe`: stacks one rank's shard of a layer's experts, a matrix at a time, quantising on the way."""

from collections.abc import Callable

import torch

from moestack.config import StackConfig
from moestack.loading.checkpoint import Matrix
from moestack.quant import format_of
from moestack.sharding import Shard
from moestack.weights import Projection


def stack_experts(
    read: Callable[[int], list[Matrix]], shard: Shard, config: StackConfig, device: torch.device
) -> tuple[Projection, Projection]:
    gate, _, _ = read(0)
    count, intermediate_size, size = len(shard.experts), len(shard.columns), gate.weight.shape[1]
    gate_up = _allocate(count, 2, intermediate_size, size, config, device, biased=gate.bias is not None)
    down = _allocate(count, 1, size, intermediate_size, config, device, biased=gate.bias is not None)
    columns = slice(shard.columns.start, shard.columns.stop)
    block = weight_format.block if (weight_format := format_of(config)) else 1
    blocks = slice(columns.start // block, -(-columns.stop // block))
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
    dtype, weight_format = getattr(torch, config.dtype), format_of(config)
    shape, stored = (parts * rows, depth), weight_format.dtype if weight_format else dtype
    blocks = [-(-side // weight_format.block) for side in (rows, depth)] if weight_format else None
    with device:
        apart = [] if config.transforms.fuse_moe.enabled else [torch.empty(shape, dtype=stored) for _ in range(count)]
        return Projection(
            weight=apart or torch.empty(count, *shape, dtype=stored),
            bias=torch.zeros(count, parts * rows, dtype=dtype) if biased else None,
            scale=torch.empty(count, parts, *blocks) if blocks else None,
        )


def _place(matrix: Matrix, projection: Projection, expert: int, part: int, config: StackConfig) -> None:
    weight, scale, bias = matrix
    rows = slice(part * len(weight), (part + 1) * len(weight))
    target = projection.weight[expert][rows]
    if weight_format := format_of(config):
        assert projection.scale is not None
        if scale is None:
            weight, scale = weight_format.quantize(weight.to(target.device, getattr(torch, config.dtype)))
        projection.scale[expert, part] = scale
    target.copy_(weight)
    if projection.bias is not None and bias is not None:
        projection.bias[expert, rows] = bias
