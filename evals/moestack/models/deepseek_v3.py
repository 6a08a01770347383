"""DeepSeek-V3: latent attention, shared experts, and dense layers first."""

from typing import Any

from moestack.architecture import Architecture, Routing, RunBoth
from moestack.layers.shared_expert import split_block


class DeepseekV3(Architecture):
    intermediate_size_key = "moe_intermediate_size"
    shared_branch = "mlp.shared_experts"
    standard_attention = False

    @property
    def routing(self) -> Routing:
        return Routing(
            normalised=self.config.norm_topk_prob,
            scale=self.config.routed_scaling_factor,
            sigmoid=True,
            groups=self.config.n_group,
            kept_groups=self.config.topk_group,
            float32_logits=True,
            float32_weights=True,
        )

    def split_branches(self, layer: Any, run_both: RunBoth) -> None:
        block = layer.mlp
        if hasattr(block, "shared_experts"):
            split_block(block, lambda hidden: block.shared_experts(hidden), run_both)  # a `setup` may replace it
