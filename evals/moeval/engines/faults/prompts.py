"""Faults in what a sequence starts from: its first token, and the prefix that it takes from the cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moestack.runtime.engine import Engine, Share
from moestack.runtime.scheduler import Chunk
from moestack.runtime.sequence import Job, Sequence
from moeval.engines.faults.planting import REUSE, Fault, around
from moeval.errors import BadInput


def _alter_prompts(engine: Engine, alter: Callable[[tuple[int, ...]], tuple[int, ...]]) -> None:
    def run(original: Callable[..., Any], jobs: list[Job], *rest: Any) -> Any:
        if any(job.prompt[0] != engine.model_config.bos_token_id for job in jobs):
            raise BadInput("this fault needs prompts that start with BOS")
        return original([replace(job, prompt=alter(job.prompt)) for job in jobs], *rest)

    around(engine, "run", run)


def bos_doubled(engine: Engine, _: float) -> None:
    """Every prompt starts with BOS twice."""
    _alter_prompts(engine, lambda prompt: prompt[:1] + prompt)


def bos_missing(engine: Engine, _: float) -> None:
    """Every prompt loses its BOS."""
    _alter_prompts(engine, lambda prompt: prompt[1:])


def _on_reuse(engine: Engine, act: Callable[[Sequence], None]) -> None:
    def allocate(original: Callable[[Sequence], bool], sequence: Sequence) -> bool:
        if (admitted := original(sequence)) and sequence.computed:
            act(sequence)
        return admitted

    for scheduler in engine.schedulers:
        around(scheduler.blocks, "allocate", allocate)


def stale_block(engine: Engine, _: float) -> None:
    """The last block of a reused prefix holds other tokens' keys and values."""
    last_reused: dict[Sequence, int] = {}
    _on_reuse(engine, lambda sequence: last_reused.update({sequence: sequence.computed // engine.block_size - 1}))

    def share_of(original: Callable[[list[Chunk]], Share], chunks: list[Chunk]) -> Share:
        true = {chunk.sequence: list(chunk.sequence.blocks) for chunk in chunks if chunk.sequence in last_reused}
        for sequence in true:
            sequence.blocks[last_reused[sequence]] = sequence.blocks[0]
        try:
            return original(chunks)
        finally:
            for sequence, blocks in true.items():
                sequence.blocks = blocks

    around(engine, "share_of", share_of)


def reused_length(engine: Engine, tokens: int) -> None:
    """A reused prefix is taken for this many tokens longer than it is, so those are skipped."""

    def skip(sequence: Sequence) -> None:
        start, prompt = sequence.computed, sequence.job.prompt
        count = min(tokens, len(prompt) - 1 - start)
        sequence.job = replace(sequence.job, prompt=prompt[:start] + prompt[start + count :])
        del sequence.tokens[start : start + count]

    _on_reuse(engine, skip)


FAULTS = [
    Fault("KV and prefix reuse", stale_block, needs=(REUSE,), in_scheduler=True),
    Fault("KV and prefix reuse", reused_length, 1, (REUSE,), in_scheduler=True),
    Fault("BOS", bos_doubled, in_scheduler=True),
    Fault("BOS", bos_missing, in_scheduler=True),
]
