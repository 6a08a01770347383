"""The offline batch engine: schedule, run, record, until every job is done."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from moestack.errors import Refused
from moestack.runtime.batch import Readout, pack, padding, reads
from moestack.runtime.blocks import BlockManager
from moestack.runtime.ranks import ManyRanks, OneRank
from moestack.runtime.runner import Recipe
from moestack.runtime.scheduler import Chunk, Scheduler
from moestack.runtime.sequence import Job, Sequence

_DEALT_TOGETHER = 8  # neighbouring jobs often share a prefix, which only one rank's cache can exploit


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

    def run(self, jobs: list[Job], finished: Callable[[Sequence], None] = lambda _: None) -> list[Sequence]:
        for job in jobs:
            self._refuse_impossible(job)
        sequences = [Sequence(job) for job in jobs]
        for index, sequence in enumerate(sequences):
            self.schedulers[index // _DEALT_TOGETHER % len(self.schedulers)].waiting.append(sequence)
        while any(scheduler.busy for scheduler in self.schedulers):
            scheduled = [scheduler.schedule() for scheduler in self.schedulers]
            for chunks, readout in zip(scheduled, self.execute(scheduled), strict=True):
                _record(chunks, readout)
            for scheduler in self.schedulers:
                for sequence in scheduler.retire():
                    finished(sequence)
        return sequences

    def execute(self, scheduled: list[list[Chunk]]) -> list[Readout]:
        # A rank with no sequences still has experts that the others need.
        batches = [pack(chunks, self.block_size) if chunks else padding(1) for chunks in scheduled]
        self._counters.update(
            steps=1,
            idle_ranks=scheduled.count([]),
            computed_tokens=sum(len(batch.tokens) for batch, chunks in zip(batches, scheduled, strict=True) if chunks),
            decoded_tokens=sum(batch.decodes for batch, chunks in zip(batches, scheduled, strict=True) if chunks),
        )
        unread = replace(batches[0], read_rows=batches[0].read_rows[:0])
        return self.ranks.step(batches + [unread] * (self.config.tp_size - len(batches)))[: len(batches)]

    def counters(self) -> dict[str, int]:
        parts = [self.ranks.counters(), *(scheduler.counters for scheduler in self.schedulers)]
        return dict(sorted(sum(parts, self._counters).items()))

    def close(self) -> None:
        self.ranks.close()
        if self.config.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _refuse_impossible(self, job: Job) -> None:
        limits = {"max_seq_len": self.config.max_seq_len or 0, "kv_cache_config": self.cache_tokens}
        for setting, limit in limits.items():
            if job.cached_tokens > limit:
                raise Refused(f"a request needs {job.cached_tokens} tokens, and {setting} allows {limit}")
        if not job.prompt or job.steps < 1:
            raise Refused("a request needs a prompt and at least one step")
        if (largest := max(job.prompt + job.forced + job.alternatives)) >= (size := self.model_config.vocab_size):
            raise Refused(f"token {largest} is outside the model's vocabulary of {size}: wrong tokenizer?")


def _record(chunks: list[Chunk], readout: Readout) -> None:
    owners = (chunk.sequence for chunk in chunks for _ in reads(chunk))
    for sequence, pick, logprobs in zip(owners, readout.picks, readout.logprobs, strict=True):
        if not sequence.picks:
            sequence.alternatives = logprobs[1 : 1 + len(sequence.job.alternatives)]
        sequence.record(pick, logprobs[0])
