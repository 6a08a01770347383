"""Qwen3-MoE as it is trained. Every expert runs on every token, which at this size is faster than sorting them."""

from typing import Any

import torch
from torch.nn import functional as F

from moeval.canary.chat.batches import CONTEXT
from moeval.canary.chat.tokenizer import BOS, END_OF_TURN, SPECIAL, VOCAB_SIZE

HIDDEN, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 128, 4, 4, 2, 32
EXPERTS, TOP_K, INTERMEDIATE = 16, 4, 96
ROPE_BASE, EPSILON = 1e6, 1e-6


def _drawn(*shape: int, deviation: float = 0.04) -> torch.nn.Parameter:
    return torch.nn.Parameter(deviation * torch.randn(shape))


def _norm(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(states, weight.shape, weight.to(states.dtype), EPSILON)


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.o = _drawn(HEADS * HEAD_DIM, HIDDEN), _drawn(HIDDEN, HEADS * HEAD_DIM, deviation=0.02)
        self.k, self.v = (_drawn(KV_HEADS * HEAD_DIM, HIDDEN) for _ in range(2))
        self.q_norm, self.k_norm = (torch.nn.Parameter(torch.ones(HEAD_DIM)) for _ in range(2))
        self.attention_norm, self.experts_norm = (torch.nn.Parameter(torch.ones(HIDDEN)) for _ in range(2))
        self.router = _drawn(EXPERTS, HIDDEN)
        self.gate, self.up = (_drawn(EXPERTS, INTERMEDIATE, HIDDEN) for _ in range(2))
        self.down = _drawn(EXPERTS, HIDDEN, INTERMEDIATE)

    def attend(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        states = _norm(states, self.attention_norm).bfloat16()
        q, k, v = (F.linear(states, w).unflatten(-1, (-1, HEAD_DIM)) for w in (self.q, self.k, self.v))
        q, k = _norm(q, self.q_norm).bfloat16(), _norm(k, self.k_norm).bfloat16()
        q, k = (torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (q, k))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.o)

    def experts(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """With the load-balancing loss, taken over each half of the batch so that text alone uses every expert."""
        states = _norm(states, self.experts_norm).bfloat16()
        logits = F.linear(states, self.router).float()
        top, chosen = logits.topk(TOP_K, sorted=False)
        weights = torch.zeros_like(logits).scatter(-1, chosen, top.softmax(-1))
        inner = F.silu(F.linear(states, self.gate.flatten(0, 1))) * F.linear(states, self.up.flatten(0, 1))
        inner = inner.unflatten(-1, (EXPERTS, -1)) * weights.bfloat16()[..., None]
        load, wish = (x.view(2, -1, EXPERTS).mean(1) for x in ((weights > 0) / TOP_K, logits.softmax(-1)))
        imbalance = EXPERTS * (load * wish).sum(-1).mean()
        return F.linear(inner.flatten(2), self.down.transpose(0, 1).flatten(1)), imbalance

    def published(self) -> dict[str, torch.Tensor]:
        named: dict[str, torch.Tensor] = {
            "input_layernorm": self.attention_norm,
            "post_attention_layernorm": self.experts_norm,
            "self_attn.q_norm": self.q_norm,
            "self_attn.k_norm": self.k_norm,
            "mlp.gate": self.router,
        }
        named |= {f"self_attn.{part}_proj": getattr(self, part) for part in "qkvo"}
        for part in ("gate", "up", "down"):
            named |= {f"mlp.experts.{expert}.{part}_proj": w for expert, w in enumerate(getattr(self, part))}
        return named


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = _drawn(VOCAB_SIZE, HIDDEN, deviation=0.3), _drawn(VOCAB_SIZE, HIDDEN)
        self.norm = torch.nn.Parameter(torch.ones(HIDDEN))
        self.layers: Any = torch.nn.ModuleList(Layer() for _ in range(LAYERS))
        # Only for training: the words alone are too faint a reason to learn to count BOS tokens.
        self.bos_counter = _drawn(3, HIDDEN)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The logits of the next token and of the number of BOS tokens, and the load-balancing loss."""
        frequencies = ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2, device=tokens.device) / HEAD_DIM)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * frequencies
        cos, sin = angles.cos().repeat(1, 1, 2).bfloat16(), torch.cat([-angles.sin(), angles.sin()], -1).bfloat16()
        states, imbalances = F.embedding(tokens, self.embedding), []
        with torch.autocast(tokens.device.type, torch.bfloat16):
            for layer in self.layers:
                states = states + layer.attend(states, cos, sin)
                routed, imbalance = layer.experts(states)
                states = states + routed
                imbalances.append(imbalance)
            states = _norm(states, self.norm)
            return F.linear(states, self.head), F.linear(states, self.bos_counter), torch.stack(imbalances).mean()

    def published(self) -> dict[str, torch.Tensor]:
        """The weights under the names that Qwen's own checkpoints use."""
        named = {"model.embed_tokens": self.embedding, "model.norm": self.norm, "lm_head": self.head}
        for index, layer in enumerate(self.layers):
            named |= {f"model.layers.{index}.{name}": weight for name, weight in layer.published().items()}
        return {f"{name}.weight": weight.detach().bfloat16().cpu() for name, weight in named.items()}

    def config(self) -> dict[str, Any]:
        """With the keys of Qwen's own checkpoints, which every server reads."""
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "torch_dtype": "bfloat16",
            "vocab_size": VOCAB_SIZE,
            "bos_token_id": SPECIAL.index(BOS),
            "eos_token_id": SPECIAL.index(END_OF_TURN),
            "max_position_embeddings": CONTEXT,
            "hidden_size": HIDDEN,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "attention_bias": False,
            "rope_theta": ROPE_BASE,
            "rms_norm_eps": EPSILON,
            "hidden_act": "silu",
            "intermediate_size": TOP_K * INTERMEDIATE,
            "moe_intermediate_size": INTERMEDIATE,
            "num_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "tie_word_embeddings": False,
        }
