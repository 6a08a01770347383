"""`elementwise_fusion`: one kernel for each norm, with the residual sum or the rotation that goes with it."""

from functools import partial
from typing import Any

import torch

from moestack.architecture import Architecture
from moestack.layers.context import Context
from moestack.models import architecture_of


class FusedNorm(torch.nn.Module):
    def __init__(self, original: Any, context: Context) -> None:
        super().__init__()
        self.weight = getattr(original, "weight", None)
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.context = context

    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        self.context.counters["fused_elementwise_calls"] += 1
        return self.context.ops.rms_norm(values, self.weight, self.eps, residual)


def apply(model: Any, context: Context) -> None:
    architecture = architecture_of(model.config)
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            model.set_submodule(name, FusedNorm(module, context))
    for layer in model.model.layers:
        if architecture.standard_attention:
            layer.self_attn.forward = partial(_attention, layer.self_attn, architecture, context)
        layer.forward = architecture.fused_forward(layer) or partial(_layer, layer, architecture.moe_block, context)


def _layer(layer: Any, block: str, context: Context, hidden: torch.Tensor, **inputs: Any) -> torch.Tensor:
    multiplier, norm = getattr(layer, "residual_multiplier", 1.0), layer.post_attention_layernorm
    attended, _ = layer.self_attn(layer.input_layernorm(hidden), inputs["position_embeddings"], None)
    normed, hidden = context.ops.add_rms_norm(attended, norm.weight, norm.eps, hidden, multiplier)
    output = getattr(layer, block)(normed)
    return torch.add(hidden, output[0] if isinstance(output, tuple) else output, alpha=multiplier)


def _attention(
    module: Any,
    architecture: Architecture,
    context: Context,
    hidden_states: torch.Tensor,
    position_embeddings: Any,
    *_: Any,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    hidden, (cos, sin) = hidden_states[0], position_embeddings
    clip = architecture.qkv_clip

    def heads(projected: torch.Tensor) -> torch.Tensor:
        return (projected if clip is None else projected.clamp(-clip, clip)).unflatten(1, (-1, module.head_dim))

    def rotated(projected: torch.Tensor, norm: FusedNorm | None) -> torch.Tensor:
        if norm is not None and architecture.qk_norm_spans_heads:
            projected, norm = norm(projected), None
        return context.ops.rotate(heads(projected), cos[0], sin[0], *((norm.weight, norm.eps) if norm else ()))

    key = module.k_proj(hidden)
    value = heads(key if module.v_proj is None else module.v_proj(hidden))
    attended = module.paged(
        rotated(module.q_proj(hidden), getattr(module, "q_norm", None)),
        rotated(key, getattr(module, "k_norm", None)),
        module.v_norm(value) if hasattr(module, "v_norm") else value,
    )
    return module.o_proj(attended.flatten(1))[None], None
