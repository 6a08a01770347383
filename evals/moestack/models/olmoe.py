"""OLMoE: queries and keys are normed across all heads, and may be clipped."""

from moestack.architecture import Architecture, Routing


class Olmoe(Architecture):
    qk_norm_spans_heads = True

    @property
    def routing(self) -> Routing:
        return Routing(normalised=self.config.norm_topk_prob)

    @property
    def qkv_clip(self) -> float | None:
        return self.config.clip_qkv
