"""One layer's routed experts, in the layout that every backend reads."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128


@dataclass(frozen=True)
class Activation:
    kind: Literal["silu", "gelu", "gelu_tanh", "clamped"]
    alpha: float = 0.0
    limit: float = 0.0

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, -1)
        if self.kind == "silu":
            return functional.silu(gate) * up
        if self.kind == "clamped":
            gate = gate.clamp(max=self.limit)
            return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)
        return functional.gelu(gate, approximate="tanh" if self.kind == "gelu_tanh" else "none") * up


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
