"""Continuous batching with chunked prefill: which tokens of which sequences run next. No tensors."""

from collections import Counter, deque
from typing import NamedTuple

from moestack.runtime.blocks import BlockManager
from moestack.runtime.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, blocks: BlockManager, max_batch_size: int, max_num_tokens: int) -> None:
        self.blocks = blocks
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule(self) -> list[Chunk]:
        """In order of admission. Only the newest sequence can be part way through its prompt, so decodes lead."""
        chunks: list[Chunk] = []
        budget = self.max_num_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            start = sequence.computed
            end = min(max(len(sequence.tokens), start + 1), start + budget)  # a decode's token may not be chosen yet
            if start < len(sequence.request.prompt):
                self.blocks.publish(sequence, end)
            if end < len(sequence.tokens):
                self.counters["prefill_chunks"] += 1
            chunks.append(Chunk(sequence, start, end))
            sequence.computed = end
            budget -= end - start
        return chunks

    def retire(self) -> list[Sequence]:
        """Steps run in order, so a sequence can give up its blocks while its last step is under way."""
        retired = [sequence for sequence in self.running if not sequence.needs_steps]
        if retired:
            self.running = [sequence for sequence in self.running if sequence.needs_steps]
        for sequence in retired:
            self.blocks.release(sequence)
        return retired

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self.max_batch_size:
            return False
        if not self.blocks.allocate(self.waiting[0]):
            self.counters["cache_waits"] += 1
            return False
        self.running.append(self.waiting.popleft())
        self.counters["reused_blocks"] += self.running[-1].computed // self.blocks.size
        return True
