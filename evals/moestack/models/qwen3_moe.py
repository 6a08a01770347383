"""Qwen3-MoE."""

from moestack.architecture import Architecture, Routing


class Qwen3Moe(Architecture):
    intermediate_size_key = "moe_intermediate_size"
    windows = "all"

    @property
    def routing(self) -> Routing:
        return Routing(normalised=self.config.norm_topk_prob)
