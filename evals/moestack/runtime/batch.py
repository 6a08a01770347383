"""One step's work, packed into a single row of tokens: on the host, and on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from moestack.runtime.scheduler import Chunk

_UNPICKED = [-1]  # no embedding takes it, so it cannot pass for a token


@dataclass(frozen=True)
class Inputs:
    """What the model and the attention kernel read."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    slots: torch.Tensor  # [rows]; a row's place in the KV cache, or −1 for padding
    starts: torch.Tensor  # [sequences + 1]; each sequence's first row
    lengths: torch.Tensor  # [sequences]; with this step's tokens
    block_tables: torch.Tensor  # [sequences, blocks]
    decodes: int  # the leading sequences, which have one row each


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    block_tables: np.ndarray
    decodes: int
    read_rows: np.ndarray  # the rows whose next-token distribution is wanted
    targets: np.ndarray  # [reads, any]; the tokens to score at each, with −1 for the greedy one
    unrounded: tuple[int, ...] = ()  # the read rows whose logits stay in float32
    top: dict[int, int] = field(default_factory=dict)  # for some read rows, how many likeliest tokens to list

    def to(self, device: torch.device) -> Inputs:
        arrays = (self.tokens, self.positions, self.slots, self.starts, self.lengths, self.block_tables)
        tokens, positions, slots, starts, lengths, tables = (
            torch.from_numpy(array).to(device, non_blocking=True) for array in arrays
        )
        return Inputs(tokens, positions, slots, starts, lengths, tables, self.decodes)


class Readout(NamedTuple):
    picks: list[int]
    logprobs: list[list[float]]  # of the batch's targets
    top: dict[int, dict[int, float]]  # by place among the reads


Pending = Callable[[], Readout]  # waits for a step that has been started


def reads(chunk: Chunk) -> range:
    """The positions in `chunk` whose next-token distribution its job needs."""
    return range(max(chunk.start, len(chunk.sequence.job.prompt) - 1), chunk.end)


def pack(chunks: list[Chunk], block_size: int) -> Batch:
    """It may come before the previous step's picks, which `feed` then fills in."""
    tokens: list[int] = []
    read_rows, unrounded, targets, top = [], [], [], {}
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        sequence, job = chunk.sequence, chunk.sequence.job
        for position in reads(chunk):
            step = position + 1 - len(job.prompt)
            read_rows.append(len(tokens) + position - chunk.start)
            if job.unrounded:
                unrounded.append(read_rows[-1])
            if job.top:
                top[read_rows[-1]] = job.top
            targets.append((job.forced[step] if job.forced else -1, *(job.alternatives if step == 0 else ())))
        tokens += sequence.tokens[chunk.start : chunk.end] or _UNPICKED
        table[: len(sequence.blocks)] = sequence.blocks

    lengths = np.array([chunk.end for chunk in chunks], np.int32)
    counts = [chunk.end - chunk.start for chunk in chunks]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(len(tokens)) + (lengths - starts[1:])[owners]
    widest = max(map(len, targets), default=1)
    return Batch(
        tokens=np.array(tokens, np.int64),
        positions=positions,
        slots=tables[owners, positions // block_size].astype(np.int64) * block_size + positions % block_size,
        starts=starts,
        lengths=lengths,
        block_tables=tables,
        decodes=sum(chunk.sequence.decoding for chunk in chunks),
        read_rows=np.array(read_rows, np.int64),
        targets=np.array([row + (-1,) * (widest - len(row)) for row in targets], np.int64).reshape(-1, widest),
        unrounded=tuple(unrounded),
        top=top,
    )


def feed(batch: Batch, chunks: list[Chunk]) -> None:
    decodes = chunks[: batch.decodes]
    batch.tokens[: len(decodes)] = [sequence.tokens[start] for sequence, start, _ in decodes]


def padding(rows: int) -> Batch:
    """Rows that belong to no sequence: they reach neither experts nor cache."""
    zeros = np.zeros(rows, np.int64)
    starts, lengths = np.arange(rows + 1, dtype=np.int32), np.zeros(rows, np.int32)
    return Batch(zeros, zeros, zeros - 1, starts, lengths, lengths[:, None], rows, zeros[:0], zeros[:0, None])
