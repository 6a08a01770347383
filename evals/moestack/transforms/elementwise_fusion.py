"""`elementwise_fusion`: one kernel for each norm, with the residual sum, gate or rotation that goes with it."""

import inspect
from functools import partial
from typing import Any

import torch

from moestack import reference
from moestack.architecture import Architecture
from moestack.layers.context import Context


class FusedNorm(torch.nn.Module):
    def __init__(self, weight: torch.Tensor | None, eps: float, context: Context) -> None:
        super().__init__()
        self.weight = weight
        self.eps = self.variance_epsilon = eps
        self.context = context

    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        self.context.counters["fused_elementwise_calls"] += 1
        return self.context.ops.rms_norm(values, self.weight, self.eps, residual)


class FusedGatedNorm(FusedNorm):
    def forward(self, values: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        self.context.counters["fused_elementwise_calls"] += 1
        return self.context.ops.gated_rms_norm(values, self.weight, self.eps, gate)


def apply(model: Any, context: Context) -> None:
    architecture = model.architecture
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm") and (fused := _fused(module, model.lm_head.weight, context)):
            model.set_submodule(name, fused)
        elif hasattr(module, "recurrent") and module.recurrent.delta and _gates_by_silu(module.norm):
            module.norm = FusedGatedNorm(module.norm.weight, module.norm.variance_epsilon, context)
    for layer in model.model.layers:
        if architecture.standard_attention and hasattr(layer, "self_attn"):
            layer.self_attn.forward = partial(_attention, layer.self_attn, architecture, context)
        if forward := architecture.fused_forward(layer):
            layer.forward = forward
        elif architecture.standard_layer and isinstance(layer.post_attention_layernorm, FusedNorm):
            layer.forward = partial(_layer, layer, architecture.moe_block, context)


def _fused(norm: Any, head: torch.Tensor, context: Context) -> FusedNorm | None:
    """Only if the kernel computes the same, with the norm's weight or with 1 more: the name covers many functions."""
    eps, weight = getattr(norm, "eps", getattr(norm, "variance_epsilon", None)), getattr(norm, "weight", None)
    if eps is None or len(inspect.signature(norm.forward).parameters) > 1 or (weight is not None and weight.dim() > 1):
        return None
    size = head.shape[1] if weight is None else len(weight)
    values = torch.linspace(-1, 2, size, device=head.device) * head.new_tensor([[[1.0], [eps**0.5]]]).float()
    if norm(values.to(head.dtype)).dtype != head.dtype:
        return None
    expected = norm(values).float()
    for candidate in (None,) if weight is None else (weight, weight.float() + 1):
        if torch.allclose(reference.rms_norm(values, candidate, eps), expected, rtol=1e-4, atol=1e-6):
            return FusedNorm(candidate, eps, context)
    return None


def _gates_by_silu(norm: Any) -> bool:
    """Whether a gated norm computes what the kernel does."""
    if (eps := getattr(norm, "variance_epsilon", None)) is None or norm.weight.dim() > 1:
        return False
    values = torch.linspace(-1, 2, len(norm.weight), device=norm.weight.device)[None]
    expected = reference.gated_rms_norm(values, norm.weight, eps, 1 - values)
    return torch.allclose(norm(values, 1 - values).float(), expected, rtol=1e-4, atol=1e-6)


def _layer(layer: Any, block: str, context: Context, hidden: torch.Tensor, **inputs: Any) -> torch.Tensor:
    multiplier, norm = getattr(layer, "residual_multiplier", 1.0), layer.post_attention_layernorm
    angles = inputs["position_embeddings"]
    attended, _ = layer.self_attn(
        hidden_states=layer.input_layernorm(hidden), position_embeddings=angles, attention_mask=None
    )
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
