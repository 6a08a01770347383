"""Gemma 4's decoder layer, with the two places that transforms change made replaceable."""

from collections.abc import Callable
from typing import Any

import torch

Branch = Callable[[], torch.Tensor]


class Forward:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.add_normed: Callable[..., torch.Tensor] = lambda norm, values, residual: residual + norm(values)
        self.run_both: Callable[[Branch, Branch], tuple[torch.Tensor, torch.Tensor]] = lambda a, b: (a(), b())

    def __call__(self, hidden: torch.Tensor, *_: Any, position_embeddings: Any, **__: Any) -> torch.Tensor:
        layer = self.layer
        attended, _weights = layer.self_attn(layer.input_layernorm(hidden), position_embeddings, None, {})
        hidden = self.add_normed(layer.post_attention_layernorm, attended, hidden)

        def dense() -> torch.Tensor:
            return layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(hidden)))

        def routed() -> torch.Tensor:
            _, routing, ids = layer.router(hidden[0])
            return layer.experts(layer.pre_feedforward_layernorm_2(hidden[0]), ids, routing)[None]

        from_dense, from_experts = self.run_both(dense, routed)
        both = self.add_normed(layer.post_feedforward_layernorm_2, from_experts, from_dense)
        return self.add_normed(layer.post_feedforward_layernorm, both, hidden).mul_(layer.layer_scalar)


def rewrite(layer: Any) -> Forward:
    if not isinstance(layer.forward, Forward):
        layer.forward = Forward(layer)
    return layer.forward
