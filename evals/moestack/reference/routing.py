"""A softmax router's choice of experts."""

import torch


def route(logits: torch.Tensor, top_k: int, *, normalised: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and ids of each token's likeliest experts, the likeliest first. Of two that tie, either may win."""
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return (weights / weights.sum(-1, keepdim=True) if normalised else weights).to(logits.dtype), ids
