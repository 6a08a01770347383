"""Greedy continuations with what a probe stores: log-probabilities, runners-up and the experts reached."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from moeval.engines.protocol import Advance, Tokens
from moeval.engines.trusted import forward
from moeval.engines.trusted.loading import experts_modules
from moeval.engines.trusted.session import TrustedSession

RIVALS = 3


@dataclass
class Trace:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    rivals: list[list[int]] = field(default_factory=list)
    rival_gaps: list[list[float]] = field(default_factory=list)
    experts: set[tuple[int, int]] = field(default_factory=set)  # (MoE layer, expert), at the scored positions


def all_experts(session: TrustedSession) -> set[tuple[int, int]]:
    layers = experts_modules(session.model)
    return {(layer, expert) for layer, module in enumerate(layers) for expert in range(len(module.down_proj))}


@torch.inference_mode()
def trace(session: TrustedSession, prompts: Sequence[Tokens], count: int, advance: Advance) -> list[Trace]:
    traces = [Trace() for _ in prompts]
    for batch in session.decoding_batches({index: len(prompt) for index, prompt in enumerate(prompts)}):
        _trace_batch(session.model, [prompts[index] for index in batch], [traces[index] for index in batch], count)
        advance(len(batch))
    return traces


def _trace_batch(model: Any, prompts: list[Tokens], traces: list[Trace], count: int) -> None:
    def note_routing(layer: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        chosen = inputs[1].view(len(prompts), -1, inputs[1].shape[-1])[:, -1]
        for row, experts in zip(traces, chosen.tolist(), strict=True):
            row.experts.update((layer, expert) for expert in experts)

    def step(index: int, logprobs: torch.Tensor) -> int | None:
        values, tokens = (part.tolist() for part in logprobs.topk(1 + RIVALS))
        row = traces[index]
        row.tokens.append(tokens[0])
        row.logprobs.append(values[0])
        row.rivals.append(tokens[1:])
        row.rival_gaps.append([values[0] - value for value in values[1:]])
        return tokens[0] if len(row.tokens) < count else None

    with ExitStack() as hooks:
        for layer, module in enumerate(experts_modules(model)):
            hooks.enter_context(module.register_forward_pre_hook(partial(note_routing, layer)))
        forward.decode(model, prompts, step)
