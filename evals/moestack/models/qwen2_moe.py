"""Qwen2-MoE: a shared expert behind a gate of its own."""

from typing import Any

import torch

from moestack.architecture import Architecture, Routing, RunBoth
from moestack.layers.shared_expert import split_block


class Qwen2Moe(Architecture):
    intermediate_size_key = "moe_intermediate_size"
    shared_branch = "mlp.shared_expert"
    windows = "by_layer"

    @property
    def routing(self) -> Routing:
        return Routing(normalised=self.config.norm_topk_prob)

    def split_branches(self, layer: Any, run_both: RunBoth) -> None:
        block = layer.mlp

        def shared(hidden: torch.Tensor) -> torch.Tensor:
            return torch.sigmoid(block.shared_expert_gate(hidden)) * block.shared_expert(hidden)

        if hasattr(block, "shared_expert"):
            split_block(block, shared, run_both)
