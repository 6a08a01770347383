"""Which experts, and which part of each, a rank holds."""

from typing import NamedTuple

from moestack.config import StackConfig
from moestack.weights import WeightFormat

_ALIGNMENT = 16  # columns


class Shard(NamedTuple):
    experts: range
    columns: range  # of each expert's intermediate size


def shard_of(
    config: StackConfig, weight_format: WeightFormat | None, rank: int, experts: int, intermediate_size: int
) -> Shard:
    """As even as it can be. With more ranks than experts or blocks, some get nothing."""
    group, part = divmod(rank, config.intermediate_slices)
    unit = weight_format.block if weight_format else _ALIGNMENT  # cutting a block would change its scale
    units = _part(-(-intermediate_size // unit), config.intermediate_slices, part)
    columns = range(min(intermediate_size, units.start * unit), min(intermediate_size, units.stop * unit))
    return Shard(_part(experts, config.expert_groups, group) if columns else range(0), columns)


def _part(count: int, parts: int, index: int) -> range:
    each, extra = divmod(count, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))
