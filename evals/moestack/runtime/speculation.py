"""Speculative decoding on the host: drafts join a step as further rows, and stay if the model chooses them too.

Each row's token is chosen as it would be without drafts, from the same random number, so the output is the same.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby, zip_longest

from moestack.runtime.drafting import Drafter, Drafts
from moestack.runtime.scheduler import Chunk, Scheduler
from moestack.runtime.sequence import Sequence

Record = Callable[[int], None]  # gives one of a step's reads to its owner


class Speculation:
    def __init__(self, drafter: Drafter, max_drafts: int, counters: Counter[str]) -> None:
        self.drafter = drafter
        self.max_drafts = max_drafts
        self.counters = counters
        self.proposed: Drafts = {}
        self.under_way: Drafts = {}  # these stand at the end of their sequences' tokens until they are verified

    def schedule(self, scheduler: Scheduler) -> list[Chunk]:
        asked = sum(len(self.proposed.get(sequence, ())) for sequence in scheduler.running)
        spare = max(0, min(asked, scheduler.max_num_tokens - len(scheduler.running)))
        decodes, longer = list[Chunk](), list[Chunk]()
        for chunk in scheduler.schedule(held_back=spare):
            sequence, start, end = chunk
            drafts = self.proposed.get(sequence, [])[:spare] if sequence.decoding else []
            if not (drafts and scheduler.blocks.reserve(sequence, start, end + len(drafts), len(drafts))):
                (decodes if sequence.decoding else longer).append(chunk)
                continue
            sequence.tokens += drafts
            self.under_way[sequence] = drafts
            spare -= len(drafts)
            if sequence.state_slots:  # a recurrent layer takes its rows in turn
                longer.append(Chunk(sequence, start, end + len(drafts)))
            else:  # a layer writes all keys before any row attends, so each draft can be a decode, and run in a graph
                decodes += [Chunk(sequence, row, row + 1) for row in range(start, end + len(drafts))]
        return decodes + longer

    def record(self, readers: list[Sequence], record: Record) -> None:
        for sequence, reads in groupby(range(len(readers)), readers.__getitem__):
            if drafts := self.under_way.pop(sequence, None):
                self.verify(sequence, drafts, reads, record)
            else:
                for read in reads:
                    record(read)

    def verify(self, sequence: Sequence, drafts: list[int], reads: Iterable[int], record: Record) -> None:
        """Keeps tokens up to the first that is not its draft. A probe's forced tokens stand in for the chosen ones."""
        del sequence.tokens[-len(drafts) :]
        accepted = 0
        for read, draft in zip_longest(reads, drafts):
            record(read)
            if sequence.stopped or sequence.tokens[-1] != draft:
                break
            accepted += 1
        sequence.computed += accepted
        counted = 0 if sequence.state_slots else 1 + len(drafts)  # as decodes, when the step started
        self.counters.update(
            draft_tokens=len(drafts),
            accepted_tokens=accepted,
            decoded_tokens=1 + accepted - counted,
            probe_drafts=accepted * bool(sequence.request.forced),
        )

    def propose(self, schedulers: list[Scheduler], step: list[list[Chunk]]) -> None:
        """Drafts take only free blocks, so they never preempt a sequence."""
        wanted = {}
        for scheduler, chunks in zip(schedulers, step, strict=True):
            for sequence in dict.fromkeys(chunk.sequence for chunk in chunks):
                known, request = len(sequence.tokens), sequence.request
                decodes_next = sequence.computed == known - 1 >= max(len(request.prompt), sequence.preempted_at + 1)
                if decodes_next and sequence.needs_steps and not request.in_prefill:
                    room = scheduler.blocks.extend(sequence, min(known + self.max_drafts, request.cached_tokens))
                    if room > known:
                        wanted[sequence] = room - known
        self.proposed = self.drafter.propose(step, wanted)
