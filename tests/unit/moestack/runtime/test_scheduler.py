from hypothesis import given, settings
from hypothesis import strategies as st

from moestack.runtime.batch import pack, reads
from moestack.runtime.blocks import BlockManager
from moestack.runtime.scheduler import Scheduler
from moestack.runtime.sequence import Request, Sequence

SIZE = 2
# Two token values, so that prompts often share a start.
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=9).map(tuple)
arrivals = st.tuples(st.integers(0, 3), tokens, tokens.map(lambda forced: forced[:4]), st.booleans(), st.integers(1, 5))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(arrivals, max_size=14), st.integers(6, 10), st.integers(1, 5), st.integers(1, 12), st.booleans())
def test_nothing_is_lost_leaked_or_overwritten_in_a_tiny_cache(arriving, blocks, batch_size, budget, reuse):
    scheduler = Scheduler(BlockManager(blocks, SIZE, reuse=reuse), batch_size, budget)
    cache, finished, wanted = {}, [], {}

    def step():
        chunks = scheduler.schedule()
        batch = pack(chunks, SIZE)
        assert len(batch.tokens) <= budget
        assert len(chunks) == len(scheduler.running) <= batch_size
        assert all(chunk.sequence.decoding and chunk.end - chunk.start == 1 for chunk in chunks[: batch.decodes])
        written = (tuple(c.sequence.tokens[: p + 1]) for c in chunks for p in range(c.start, c.end))
        cache.update(zip(batch.slots.tolist(), written, strict=True))
        for table, (sequence, _, end) in zip(batch.block_tables, chunks, strict=True):
            # Every token that a sequence attends to was computed after exactly that sequence's earlier tokens.
            assert [cache[table[p // SIZE] * SIZE + p % SIZE] for p in range(end)] == [
                tuple(sequence.tokens[: p + 1]) for p in range(end)
            ]
        owners = [chunk.sequence for chunk in chunks for _ in reads(chunk)]
        for sequence, [target] in zip(owners, batch.targets.tolist(), strict=True):
            sequence.record(target, 0.0)
        finished.extend(scheduler.retire())

    for wait, prompt, forced, in_prefill, stop_after in arriving:
        stop = None if in_prefill else lambda chosen_tokens, limit=stop_after: len(chosen_tokens) == limit
        sequence = Sequence(Request(prompt, len(forced), forced, in_prefill, stop=stop))
        wanted[sequence] = list(forced if in_prefill else forced[:stop_after])
        scheduler.waiting.append(sequence)
        for _ in range(wait):
            if scheduler.busy:
                step()
    while scheduler.busy:
        step()

    assert len(finished) == len(wanted)
    assert {sequence: sequence.chosen_tokens for sequence in finished} == wanted
    assert (scheduler.blocks.available, any(scheduler.blocks.holders)) == (blocks, False)


def test_requests_admitted_together_compute_their_common_prefix_once():
    scheduler = Scheduler(BlockManager(20, SIZE, reuse=True), 8, 100)
    scheduler.waiting.extend(Sequence(Request((1, 2, 3, 4, last), 1)) for last in (5, 6, 7))
    assert [(chunk.start, chunk.end) for chunk in scheduler.schedule()] == [(0, 5), (4, 5), (4, 5)]
