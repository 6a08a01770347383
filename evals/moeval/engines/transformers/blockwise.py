"""A long sequence in bounded memory: the model's own attention and experts, a block of rows at a time."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from moeval.engines.transformers.changes import Change, around
from moeval.engines.transformers.loading import experts_modules

_SCORES = {"cpu": 2**25, "cuda": 2**29}  # held at once
_MOST_QUERIES, _EXPERT_ROWS = 512, 8192


def suits(model: Any) -> bool:
    """A sparse attention's indexer works on the mask itself, and older models do not take an attention function."""
    indexed = any(type(module).__name__.endswith("Indexer") for module in model.modules())
    return model.is_backend_compatible() and not indexed


def changes(model: Any, attention: str) -> list[Change]:
    """`attention` is the implementation that computes each block."""
    name = f"{attention}_by_blocks"
    AttentionInterface.register(name, partial(_attend, attention))
    # The mask is left unmade, since it alone has the square of the length.
    AttentionMaskInterface.register(name, lambda **shape: partial(AttentionMaskInterface()[attention], **shape))
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    return [Change(config, "_attn_implementation_internal", name) for config in configs.values()] + [
        around(experts, _by_rows) for experts in experts_modules(model)
    ]


def _attend(
    implementation: str,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Callable[..., torch.Tensor],
    **options: Any,
) -> tuple[torch.Tensor, None]:
    (_, heads, length, _), eager = query.shape, implementation == "eager"
    own = sys.modules[type(module).__module__]
    attend = own.eager_attention_forward if eager else AttentionInterface()[implementation]
    rows = min(_MOST_QUERIES, max(1, _SCORES[query.device.type] // (length * heads if eager else length)))
    output = query.new_empty(len(query), length, heads, value.shape[-1])
    for start in reversed(range(0, length, rows)):  # the largest first, so that its memory serves the rest
        stop = min(length, start + rows)
        mask = attention_mask(q_offset=start, q_length=stop - start, kv_length=stop, allow_is_causal_skip=False)
        block = query[:, :, start:stop], key[:, :, :stop], value[:, :, :stop]
        output[:, start:stop] = attend(module, *block, mask, **options)[0]
    return output, None


def _by_rows(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([forward(*block) for block in zip(*(each.split(_EXPERT_ROWS) for each in inputs), strict=True)])
