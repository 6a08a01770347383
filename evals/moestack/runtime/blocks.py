"""Who holds which block of the KV cache, and which blocks hold a prefix worth keeping. No tensors."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from moestack.runtime.sequence import Sequence

# A block's content: the serial number of the content before it, and its own tokens. Exact, so nothing can collide.
BlockKey = tuple[int, tuple[int, ...]]


class BlockManager:
    def __init__(self, count: int, size: int, *, reuse: bool) -> None:
        self.size = size
        self.reuse = reuse
        self.holders = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by no one, oldest first
        self._cached: dict[BlockKey, tuple[int, int]] = {}  # to block and serial number
        self._keys: dict[int, BlockKey] = {}
        self._serials = itertools.count(1)
        self._withheld: list[int] = []
        self.evictions = 0

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self, sequence: Sequence) -> bool:
        """Reserve blocks for the tokens that `sequence` has so far."""
        shared = list(self._cached_prefix(sequence))
        fresh = -(-len(sequence.tokens) // self.size) - len(shared)
        if fresh + sum(block in self._idle for block in shared) > self.available:
            return False
        for block in shared:
            self._idle.pop(block, None)
        sequence.blocks = shared + [self._take() for _ in range(fresh)]
        sequence.computed = len(shared) * self.size
        for block in sequence.blocks:
            self.holders[block] += 1
        return True

    def grow(self, sequence: Sequence) -> None:
        sequence.blocks.append(self._take())
        self.holders[sequence.blocks[-1]] += 1

    def publish(self, sequence: Sequence, end: int) -> None:
        """Offer the prompt's blocks up to token `end` for reuse.

        They may be ones that this step computes: each layer writes all its keys before any token attends.
        """
        serial = 0
        for index, tokens in enumerate(self._contents(sequence, min(end, len(sequence.request.prompt)))):
            key, block = (serial, tokens), sequence.blocks[index]
            if key not in self._cached:
                self._cached.pop(self._keys.get(block, key), None)
                self._cached[key], self._keys[block] = (block, next(self._serials)), key
            serial = self._cached[key][1]

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self.holders[block] -= 1
            if self.holders[block] == 0:
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.blocks = []

    def forget_idle(self) -> None:
        self._empty += self._idle
        for block in self._idle:
            del self._cached[self._keys.pop(block)]
        self._idle.clear()

    def cap(self, count: int) -> None:
        """Use only this many blocks from now on, or as many as are in use."""
        self._empty += self._withheld
        kept = max(len(self._empty) - (len(self.holders) - count), 0)
        self._empty, self._withheld = self._empty[:kept], self._empty[kept:]

    def _contents(self, sequence: Sequence, end: int) -> Iterator[tuple[int, ...]]:
        for start in range(0, end - self.size + 1 if self.reuse else 0, self.size):
            yield sequence.request.prompt[start : start + self.size]

    def _cached_prefix(self, sequence: Sequence) -> Iterator[int]:
        serial = 0
        for tokens in self._contents(sequence, len(sequence.request.prompt) - 1):  # the last token gives the logits
            if (serial, tokens) not in self._cached:
                return
            block, serial = self._cached[serial, tokens]
            yield block

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        self.evictions += 1
        del self._cached[self._keys.pop(block)]
        return block
