"""Granite MoE: scaled logits."""

import torch

from moestack.architecture import Architecture


class GraniteMoe(Architecture):
    moe_block = "block_sparse_moe"

    def scale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().div_(self.config.logits_scaling)
