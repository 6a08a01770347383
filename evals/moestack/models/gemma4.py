"""Gemma 4: a dense branch beside the experts, a norm on each side of every branch, and capped logits."""

from collections.abc import Callable
from typing import Any

import torch

from moestack.architecture import Architecture, Routing, RunBoth
from moestack.errors import InvalidConfig


class Gemma4(Architecture):
    intermediate_size_key = "moe_intermediate_size"
    top_k_key = "top_k_experts"
    activation_key = "hidden_activation"
    shared_branch = "mlp"
    shared_output_norm = "post_feedforward_layernorm_1"
    routed_output_norm = "post_feedforward_layernorm_2"
    windows = "by_layer"

    @property
    def routing(self) -> Routing:
        return Routing(normed_input=True, float32_weights=True)

    def validate(self) -> None:
        if not self.config.enable_moe_block:
            raise InvalidConfig("this Gemma 4 is dense, and the stack runs only models with routed experts")
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
            if getattr(self.config, key):
                raise InvalidConfig(f"the stack does not run Gemma 4 with {key}")
        if self.config.use_bidirectional_attention == "all":
            raise InvalidConfig("the stack does not run Gemma 4 with bidirectional attention")
        super().validate()

    def scale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        cap = self.config.final_logit_softcapping
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def fused_forward(self, layer: Any) -> Callable[..., torch.Tensor]:
        forward = _rewrite(layer)
        forward.add_normed = lambda norm, values, residual: norm(values, residual)
        return forward

    def split_branches(self, layer: Any, run_both: RunBoth) -> None:
        _rewrite(layer).run_both = run_both


class _Forward:
    """The decoder layer, with the two places that transforms change made replaceable."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.add_normed: Callable[..., torch.Tensor] = lambda norm, values, residual: residual + norm(values)
        self.run_both: RunBoth = lambda a, b: (a(), b())

    def __call__(self, hidden: torch.Tensor, *_: Any, position_embeddings: Any, **__: Any) -> torch.Tensor:
        layer = self.layer
        attended, _weights = layer.self_attn(layer.input_layernorm(hidden), position_embeddings, None, {})
        hidden = self.add_normed(layer.post_attention_layernorm, attended, hidden)

        def dense() -> torch.Tensor:
            return layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(hidden)))

        def routed() -> torch.Tensor:
            _, topk_weights, ids = layer.router(hidden[0])
            return layer.experts(layer.pre_feedforward_layernorm_2(hidden[0]), ids, topk_weights)[None]

        from_dense, from_experts = self.run_both(dense, routed)
        both = self.add_normed(layer.post_feedforward_layernorm_2, from_experts, from_dense)
        return self.add_normed(layer.post_feedforward_layernorm, both, hidden).mul_(layer.layer_scalar)


def _rewrite(layer: Any) -> _Forward:
    if not isinstance(layer.forward, _Forward):
        layer.forward = _Forward(layer)
    return layer.forward
