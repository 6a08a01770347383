"""Faults that depend on where a token falls: in a batch, a chunk, a graph or a window."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from moestack.runtime.batch import Batch, Pending
from moestack.runtime.runner import Runner
from moeval.engines.faults import planting
from moeval.engines.faults.planting import Fault, around, graph_size, mark_rows, moe_layers, replace_moe_output
from moeval.errors import BadInput

Tensor = torch.Tensor


def _one_in(period: int) -> Callable[[int], np.ndarray]:
    """Picks every `period`th row, counting on from step to step."""
    seen = 0

    def pick(rows: int) -> np.ndarray:
        nonlocal seen
        seen += rows
        return np.flatnonzero(np.arange(seen - rows + 1, seen + 1) % period == 0)

    return pick


def _alter_batches(runner: Runner, alter: Callable[[Batch], Batch]) -> None:
    around(runner, "step", lambda original, batch: original(alter(batch)))


def _last_row_if_padded(runner: Runner) -> Callable[[Batch], list[int]]:
    return lambda batch: [-1] if (graph_size(runner, batch) or 0) > len(batch.tokens) else []


def padding_leak(runner: Runner, _: float) -> None:
    """In a padded decode batch, the last real row is taken for padding by the experts."""
    replace_moe_output(runner, _last_row_if_padded(runner))


def padding_nan(runner: Runner, _: float) -> None:
    """In a padded decode batch, a padding row's NaN reaches the last real row."""
    replace_moe_output(runner, _last_row_if_padded(runner), math.nan)


def frozen_positions(runner: Runner, _: float) -> None:
    """Decode graphs go on reading the positions that they were captured with."""
    _alter_batches(runner, lambda b: replace(b, positions=np.zeros_like(b.positions)) if graph_size(runner, b) else b)


def stale_workspace(runner: Runner, blocks: int) -> None:
    """Decode graphs write to a freed workspace, where this many blocks of the first layer's cache now lie."""

    def step(original: Callable[[Batch], Pending], batch: Batch) -> Pending:
        if graph_size(runner, batch):
            runner.layers[0].self_attn.paged.cache[1][:blocks] = 0
        return original(batch)

    around(runner, "step", torch.inference_mode()(step))


def recycled_chunk_buffer(runner: Runner, period: int) -> None:
    """A fused norm reuses the buffer of a chunk in flight: one of its rows in this many is the row before."""

    def compute(original: Callable[..., Tensor], hidden: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        stale = torch.arange(len(hidden), device=hidden.device)[:, None] % period == period - 1
        return original(torch.where(stale, hidden.roll(1, 0), hidden), ids, routing)

    for _, moe in moe_layers(runner):
        around(moe, "compute", compute)


def stream_race(runner: Runner, period: int) -> None:
    """In decode graphs, the side stream reads one row in this many after its memory has been recycled."""
    pick = _one_in(period)
    marked = mark_rows(runner, lambda batch: pick(len(batch.tokens) if graph_size(runner, batch) else 0))

    def raced(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.where(marked(inputs[0].shape[-2]), inputs[0].roll(1, -2), inputs[0])

    for branch in planting.shared_branches(runner):
        branch.register_forward_pre_hook(raced)


def lost_token(runner: Runner, period: int) -> None:
    """One token in this many gets no output from the experts."""
    pick = _one_in(period)
    replace_moe_output(runner, lambda batch: pick(len(batch.tokens)))


def prefill_chunk_edge(runner: Runner, _: float) -> None:
    """The last token of a full prefill chunk gets no output from the experts."""
    replace_moe_output(
        runner, lambda batch: [-1] if batch.decodes < len(batch.tokens) == runner.config.max_num_tokens else []
    )


def moe_chunk_edge(runner: Runner, _: float) -> None:
    """When the experts run in chunks, each chunk's last token is lost."""

    def in_chunks(original: Callable[..., Tensor], hidden: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        output, count = original(hidden, ids, routing), -(-len(hidden) // runner.context.moe_max_num_tokens)
        for chunk in output.tensor_split(count) if count > 1 else ():
            chunk[-1].zero_()
        return output

    for _layer, moe in moe_layers(runner):
        around(moe, "in_chunks", in_chunks)


def offset_wrap(runner: Runner, rows: int) -> None:
    """The experts' input offset wraps after this many rows, as a 32-bit one does in a large enough batch."""

    def compute(original: Callable[..., Tensor], hidden: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        return original(hidden[torch.arange(len(hidden), device=hidden.device) % rows], ids, routing)

    for _, moe in moe_layers(runner):
        around(moe, "compute", compute)


def window_short(runner: Runner, tokens: int) -> None:
    """The sliding window is this many tokens too short."""
    sliding = [layer.self_attn.paged for layer in runner.layers if layer.self_attn.paged.window]
    if not sliding:
        raise BadInput("this fault needs a sliding window, and the model has none")
    for attention in sliding:
        attention.window = max(1, attention.window - tokens)


def decode_position(runner: Runner, offset: int) -> None:
    """In decode, positions are this much too high."""
    _alter_batches(
        runner, lambda b: replace(b, positions=b.positions + offset * (np.arange(len(b.tokens)) < b.decodes))
    )


def wrong_pick(runner: Runner, period: int) -> None:
    """In decode, one pick in this many is the neighbouring token id, while every log-probability is right."""
    pick = _one_in(period)

    def step(original: Callable[[Batch], Pending], batch: Batch) -> Pending:
        readout = original(batch)()
        for row in pick(min(batch.decodes, len(readout.picks))):
            readout.picks[row] = abs(readout.picks[row] - 1)
        return lambda: readout

    around(runner, "step", step)


FAULTS = [
    Fault("graph padding", padding_leak, needs=(planting.GRAPHS,)),
    Fault("graph padding", padding_nan, needs=(planting.GRAPHS,)),
    Fault("stale buffers", frozen_positions, needs=(planting.GRAPHS,)),
    Fault("stale buffers", stale_workspace, 64, (planting.GRAPHS,)),
    Fault("stale buffers", recycled_chunk_buffer, 16, (planting.BATCHED_BACKEND, planting.FUSION, planting.MOE_CHUNKS)),
    Fault("stream race", stream_race, 32, (planting.STREAMS, planting.FUSION, planting.GRAPHS)),
    Fault("chunks and tiles", lost_token, 256),
    Fault("chunks and tiles", prefill_chunk_edge),
    Fault("chunks and tiles", moe_chunk_edge, needs=(planting.MOE_CHUNKS,)),
    Fault("chunks and tiles", offset_wrap, 1920),
    Fault("window and RoPE", window_short, 1),
    Fault("window and RoPE", decode_position, 1),
    Fault("sampling", wrong_pick, 256),
]
