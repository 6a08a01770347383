"""`multi_stream_moe`: the shared or dense branch on a second stream, beside the routed experts."""

from typing import Any

import torch

from moestack.architecture import Branch, RunBoth
from moestack.layers.context import Context
from moestack.models import architecture_of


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
    architecture = architecture_of(model.config)
    for layer in model.model.layers:
        architecture.split_branches(layer, run_both)
