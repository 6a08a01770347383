"""One layer's KV cache, and the attention that transformers' modules call through it."""

from typing import Any

import torch
from transformers import AttentionInterface

from moestack.layers.context import Context

IMPLEMENTATION = "moestack"


class PagedAttention:
    def __init__(self, context: Context, scale: float, window: int | None, sinks: torch.Tensor | None) -> None:
        self.context = context
        self.scale = scale
        self.window = window
        self.sinks = sinks
        self.token: tuple[torch.Tensor, ...] = ()  # an empty key and value, which show the shapes to cache
        self.cache: tuple[torch.Tensor, ...] = ()

    @property
    def bytes_per_token(self) -> int:
        return sum(part.shape[1:].numel() * part.itemsize for part in self.token)

    def allocate(self, blocks: int, block_size: int) -> None:
        self.cache = tuple(part.new_empty(blocks, block_size, *part.shape[1:]) for part in self.token)

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Each is [tokens, heads, head size]."""
        context = self.context
        out = context.workspace.get("attention.out", (*query.shape[:2], value.shape[2]), query.dtype)
        if not self.cache:  # the pass that measures memory, before the cache is sized
            self.token = tuple(part.new_empty(0, *part.shape[1:]) for part in (key, value))
            context.workspace.get("attention.query", query.shape, query.dtype)
            return out.zero_()
        context.ops.store_kv(key, value, *self.cache, context.inputs.slots)
        if context.outside_graph is None:
            self.attend(query, out)
        else:
            # Through the workspace, or every layer of every captured size would pin a query of its own.
            kept = context.workspace.get("attention.query", query.shape, query.dtype).copy_(query)
            out.zero_()
            context.outside_graph(lambda: self.attend(kept, out))
        return out

    def attend(self, query: torch.Tensor, out: torch.Tensor) -> None:
        self.context.ops.paged_attention(
            query, *self.cache, self.context.inputs, out, scale=self.scale, window=self.window, sinks=self.sinks
        )


def _from_transformers(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
) -> tuple[torch.Tensor, None]:
    by_token = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return module.paged(*by_token)[None], None


AttentionInterface.register(IMPLEMENTATION, _from_transformers)
