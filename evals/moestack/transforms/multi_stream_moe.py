"""`multi_stream_moe`: the shared or dense branch on a second stream, beside the routed experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moestack.runtime.context import Context
from moestack.transforms import gemma
from moestack.transforms.gemma import Branch

RunBoth = Callable[[Branch, Branch], tuple[torch.Tensor, torch.Tensor]]


class SideStream:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.stream = torch.cuda.Stream(context.device)

    def __call__(self, beside: Branch, routed: Branch) -> tuple[torch.Tensor, torch.Tensor]:
        # Events order work, but do not keep a tensor alive. Two things make this safe: `beside` holds its input
        # until the join, and its output's memory is reused only on this stream, after the next fork's wait.
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            shared = beside()
        experts = routed()
        main.wait_stream(self.stream)
        self.context.counters["side_stream_forks"] += 1
        return shared, experts


def apply(model: Any, run_both: RunBoth) -> None:
    for layer in model.model.layers:
        if model.config.model_type == "gemma4_text":
            gemma.rewrite(layer).run_both = run_both
        elif any(hasattr(getattr(layer, "mlp", None), name) for name in ("shared_expert", "shared_experts")):
            layer.mlp.forward = partial(_block, layer.mlp, run_both)


def _block(block: Any, run_both: RunBoth, hidden: torch.Tensor) -> torch.Tensor:
    def shared() -> torch.Tensor:
        if hasattr(block, "shared_experts"):
            return block.shared_experts(hidden)
        return torch.sigmoid(block.shared_expert_gate(hidden)) * block.shared_expert(hidden)

    def routed() -> torch.Tensor:
        _, routing, ids = block.gate(hidden[0])
        return block.experts(hidden[0], ids, routing)[None]

    return torch.add(*run_both(shared, routed))
