"""The offline batch engine: schedule, run, record, until every job is done.

The host plans each step while the device runs the one before. So a sequence that stops may ride one more, unread.
"""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from moestack.errors import Refused
from moestack.runtime.batch import Batch, Readout, feed, pack, padding, reads
from moestack.runtime.blocks import BlockManager
from moestack.runtime.ranks import ManyRanks, OneRank
from moestack.runtime.runner import Recipe
from moestack.runtime.scheduler import Chunk, Scheduler
from moestack.runtime.sequence import Job, Sequence

_DEALT_TOGETHER = 8  # neighbouring jobs often share a prefix, which only one rank's cache can exploit


class Share(NamedTuple):
    """One data-parallel rank's part of a step."""

    chunks: list[Chunk]
    batch: Batch
    readers: list[Sequence]  # the owner of each read row


class Engine:
    def __init__(self, recipe: Recipe) -> None:
        self.config = config = recipe.config
        assert config.max_num_tokens, "the settings must be resolved"
        self.model_config = recipe.model
        self.ranks = OneRank(recipe) if config.tp_size == 1 else ManyRanks(recipe)
        self.block_size = config.kv_cache_config.tokens_per_block
        self.cache_tokens = self.ranks.blocks * self.block_size
        self.schedulers = [
            Scheduler(
                BlockManager(self.ranks.blocks, self.block_size, reuse=config.kv_cache_config.enable_block_reuse),
                config.max_batch_size,
                config.max_num_tokens,
            )
            for _ in range(config.dp_size)
        ]
        self._counters: Counter[str] = Counter()
        self._unfinished = False

    def run(self, jobs: list[Job], finished: Callable[[Sequence], None] = lambda _: None) -> list[Sequence]:
        if self._unfinished:  # its cache offers blocks that were never computed, and its ranks may hold unread replies
            raise RuntimeError("an earlier run on this engine was interrupted; open a new one")
        for job in jobs:
            self._refuse_impossible(job)
        sequences = [Sequence(job) for job in jobs]
        self._unfinished = True
        for index, sequence in enumerate(sequences):
            self.schedulers[index // _DEALT_TOGETHER % len(self.schedulers)].waiting.append(sequence)
        step = self._plan()
        while step:
            wait, following = self.execute(step), self._plan()
            for share, readout in zip(step, wait(), strict=False):  # ranks that repeat the first read nothing
                _record(share.readers, readout, finished)
            wanted = any(not chunk.sequence.stopped for share in following for chunk in share.chunks)
            step = following if wanted else self._plan()
        self._unfinished = False
        return sequences

    def flush_cache(self) -> None:
        for scheduler in self.schedulers:
            scheduler.blocks.forget_idle()

    def share_of(self, chunks: list[Chunk]) -> Share:
        # A rank with no sequences still has experts that the others need.
        batch = pack(chunks, self.block_size) if chunks else padding(1)
        return Share(chunks, batch, [chunk.sequence for chunk in chunks for _ in reads(chunk)])

    def execute(self, step: list[Share]) -> Callable[[], list[Readout]]:
        """Starts `step`. The result waits for it."""
        self._counters["steps"] += 1
        for chunks, batch, _ in step:
            feed(batch, chunks)
            decoded = sum(not chunk.sequence.stopped for chunk in chunks[: batch.decodes])
            self._counters.update(
                {"computed_tokens": len(batch.tokens), "decoded_tokens": decoded} if chunks else {"idle_ranks": 1}
            )
        batches = [share.batch for share in step]
        unread = replace(batches[0], read_rows=batches[0].read_rows[:0])
        return self.ranks.step(batches + [unread] * (self.config.tp_size - len(batches)))

    def counters(self) -> dict[str, int]:
        parts = [self.ranks.counters(), *(scheduler.counters for scheduler in self.schedulers)]
        return dict(sorted(sum(parts, self._counters).items()))

    def close(self) -> None:
        self.ranks.close()
        if self.config.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _plan(self) -> list[Share]:
        for scheduler in self.schedulers:
            scheduler.retire()
        if not any(scheduler.busy for scheduler in self.schedulers):
            return []
        return [self.share_of(scheduler.schedule()) for scheduler in self.schedulers]

    def _refuse_impossible(self, job: Job) -> None:
        limits = {"max_seq_len": self.config.max_seq_len or 0, "kv_cache_config": self.cache_tokens}
        for setting, limit in limits.items():
            if job.cached_tokens > limit:
                raise Refused(f"a request needs {job.cached_tokens} tokens, and {setting} allows {limit}")
        if not job.prompt or job.steps < 1:
            raise Refused("a request needs a prompt and at least one step")
        if (largest := max(job.prompt + job.forced + job.alternatives)) >= (size := self.model_config.vocab_size):
            raise Refused(f"token {largest} is outside the model's vocabulary of {size}: wrong tokenizer?")


def _record(readers: list[Sequence], readout: Readout, finished: Callable[[Sequence], None]) -> None:
    for read, (sequence, pick, logprobs) in enumerate(zip(readers, readout.picks, readout.logprobs, strict=True)):
        if sequence.stopped:
            continue
        if not sequence.picks:
            sequence.alternatives = logprobs[1 : 1 + len(sequence.job.alternatives)]
        if sequence.job.top:
            sequence.top.append(readout.top[read])
        sequence.record(pick, logprobs[0])
        if sequence.finished:
            finished(sequence)
