"""One layer's routed experts, in the layout that every backend reads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from moestack.activation import Activation


@dataclass(frozen=True)
class WeightFormat:
    """How quantised experts are stored. Each module of `moestack.quant` has one."""

    dtype: torch.dtype
    block: int  # the side of the square of weights that share a scale
    quantize: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]  # a matrix, to its values and scales


@dataclass(frozen=True)
class Projection:
    weight: torch.Tensor | list[torch.Tensor]  # [experts, outputs, inputs]; a list only with fuse_moe off
    bias: torch.Tensor | None = None  # [experts, outputs]
    scale: torch.Tensor | None = None  # FP8: [experts, parts, output blocks, input blocks]; gate and up are two parts

    @property
    def stacked(self) -> torch.Tensor:
        assert isinstance(self.weight, torch.Tensor), "this backend needs fuse_moe"
        return self.weight


@dataclass(frozen=True)
class ExpertWeights:
    gate_up: Projection  # all the gate's rows, then all the up projection's
    down: Projection
    activation: Activation

    @property
    def experts(self) -> int:
        return len(self.down.weight)
