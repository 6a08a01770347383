"""Granite MoE: scaled logits."""

import torch

from moestack.architecture import Architecture, Routing


class GraniteMoe(Architecture):
    moe_block = "block_sparse_moe"

    @property
    def routing(self) -> Routing:
        return Routing()

    def scale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().div_(self.config.logits_scaling)
