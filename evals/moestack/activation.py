"""What an expert computes between its two matmuls."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional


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
