"""The conditions: how each is named, created and confirmed, and which others would explain its failure."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from moeval.formats.run import Phase
from moeval.formats.serving import CounterName
from moeval.verdict.consistency import traffic
from moeval.verdict.consistency.texts import TOKENS, Text, Texts

Traffic = Callable[[Texts, Sequence[Text], bool], list[traffic.Step]]
Risen = Mapping[CounterName, int]


class Condition(NamedTuple):
    kind: str  # of its cause
    words: str  # that follow "only"
    explained_by: tuple[str, ...] = ()  # conditions that it involves, or that any fault of theirs would set off


_CACHED = ("cached_at_edge", "cached_off_edge")
_LARGE_BLOCK = 256  # where the size is not known, one condition has prompts that fill even this
_CHUNKED = ("chunked", "long_prompt", "full_step")
# In the order in which causes are named.
CONDITIONS = {
    "again": Condition("repeat", "when asked again, alone"),
    "cached_at_edge": Condition("cached", "with a cached prefix that ends at a block's edge"),
    "cached_off_edge": Condition("cached", "with a cached prefix that ends off a block's edge"),
    "chunked": Condition("chunked", "in chunked prefill"),
    "decode": Condition("decode", "in decode, against prefill", ("chunked",)),
    "cached_answer": Condition(
        "cached", "with a cached prefix that ends in an earlier answer", (*_CACHED, "decode", *_CHUNKED)
    ),
    "long_prompt": Condition("chunked", "in the chunked prefill of a long prompt", ("decode", *_CACHED)),
    "crowd": Condition("crowd", "in a crowd", ("chunked", "long_prompt")),
    "full_step": Condition("chunked", "in chunked prefill, where a full step cuts the prompt", ("chunked", "crowd")),
    "small_steps": Condition("small_steps", "in steps of 1 to 3 tokens", ("chunked", "crowd")),
    "tiny_chunks": Condition("small_steps", "in prefill steps of 1 to 3 tokens", (*_CACHED, "chunked", "small_steps")),
    "cached_crowd": Condition(
        "cached_crowd", "in a crowd whose cached prefixes exceed 8,192 tokens", (*_CACHED, "crowd", *_CHUNKED)
    ),
    "evicted": Condition("evicted", "after eviction from the cache", (*_CACHED, "crowd", "small_steps", *_CHUNKED)),
    "neighbours": Condition("neighbours", "beside neighbours with other settings", ("crowd", "small_steps", *_CHUNKED)),
}


class Test(NamedTuple):
    """A condition in one phase."""

    condition: str
    phase: Phase
    against: Phase  # the phase of the plain run that it is compared with
    traffic: Traffic
    confirmed_by: Callable[[Risen], bool] | None = None  # None where the requests alone make it so
    fillers: int = 0  # the tokens that each probe costs beyond its own
    prompts_over: int = 0  # tokens; a shorter one would not be cached
    lengths: range | None = None  # of prompts; any other is lengthened or cut, at its start


def explainers(name: str) -> tuple[str, ...]:
    return ("again", *CONDITIONS[name].explained_by) if name != "again" else ()


def was_cold(risen: Risen) -> bool:
    return risen.get("cached_tokens") == 0


def tests_for(texts: Texts) -> tuple[list[Test], dict[str, str]]:
    """With the conditions that this engine cannot be put under, and why. `again` is last, to meet what others left."""
    serving, phases = texts.serving, texts.context.capabilities.phases
    tests: list[Test] = []
    left_out: dict[str, str] = {}
    prompts_over = dict.fromkeys((*_CACHED, "cached_answer", "cached_crowd", "evicted"), texts.block)
    prompts_over["cached_at_edge"] = serving.block_tokens or _LARGE_BLOCK

    def add(name: str, phase: Phase, how: Traffic, by: Callable[[Risen], bool] | None, unless: str = "") -> None:
        if unless or phase not in phases:
            left_out.setdefault(name, unless or f"the engine gives no log-probabilities in {phase}")
        else:
            tests.append(Test(name, phase, phase, how, by, prompts_over=prompts_over.get(name, 0)))

    def rose(counter: CounterName, above: int = 0) -> Callable[[Risen], bool]:
        return lambda risen: risen.get(counter, 0) > above

    def batched(risen: Risen) -> bool:
        return risen.get("decoded_tokens", 0) > risen.get("steps", 0) > 0

    def crowded_cache(risen: Risen) -> bool:
        return batched(risen) and rose("cached_tokens", traffic.CROWDED_PREFIXES)(risen)

    uncached = "prefix caching is off" * (serving.prefix_caching is False)
    single = "the engine takes one request at a time" * (serving.most_at_once == 1)
    needed = traffic.CROWDED_PREFIXES // texts.filler_length + 4
    few = f"the engine takes fewer than {needed} requests at a time" * (texts.most_at_once < needed)
    generating: Phase = "decode" if texts.decodes else "prefill"
    cached: Phase = "prefill" if serving.caches_scored_prompts and "prefill" in phases else generating

    if len(phases) == 2:
        tests.append(Test("decode", "decode", "prefill", traffic.alone))
    else:
        add("decode", "decode", traffic.half_in_prefill, None)
    add("cached_at_edge", cached, traffic.cached_at_edge, rose("cached_tokens"), uncached)
    add("cached_off_edge", cached, traffic.cached_off_edge, rose("cached_tokens"), uncached)
    add("cached_answer", "decode", traffic.cached_answer, rose("cached_tokens"), uncached)
    add("small_steps", "decode", traffic.small_batches, batched, single)
    if serving.takes_caps:
        add("tiny_chunks", "prefill", traffic.tiny_steps, rose("chunks"), uncached)
        add("chunked", "prefill", traffic.capped_chunks, rose("chunks"))
        step = serving.step_tokens or 0
        tests.append(Test("full_step", "prefill", "prefill", traffic.cut_by_a_full_step, rose("chunks"), step))
    else:
        if texts.decodes and (step := long_step(texts)):
            tests.append(Test("long_prompt", "decode", "decode", traffic.half_in_prefill, rose("chunks"), 2 * step))
        else:
            left_out["long_prompt"] = "a step holds the longest one" if texts.decodes else "the engine does not decode"
        if lengths := _overflowing_lengths(texts):
            phase: Phase = "prefill" if "prefill" in phases else "decode"
            how, step = traffic.overflowing_steps, traffic.step_to_fill(texts)
            tests.append(Test("full_step", phase, phase, how, rose("chunks"), step, lengths=lengths))
        else:
            left_out["full_step"] = "the requests that the engine takes at a time are not known to fill a step"
    add("crowd", "decode", traffic.crowd_in_decode, batched, single)
    add("crowd", "prefill", traffic.crowd_in_prefill, None if texts.decodes else batched, single)
    add("cached_crowd", generating, traffic.cached_crowd, crowded_cache, uncached or single or few)
    add("evicted", generating, traffic.evicted, rose("evictions"), uncached)
    add("neighbours", "decode", traffic.neighbours, batched, single)
    for phase in phases:
        add("again", phase, traffic.alone, None)
    return tests, {name: why for name, why in left_out.items() if name not in {test.condition for test in tests}}


def _overflowing_lengths(texts: Texts) -> range:
    """Of prompts that overflow a step when they wait together, and still fit the context."""
    step, waiting = traffic.step_to_fill(texts), texts.most_at_once - 1
    if (
        waiting < 2
        or step > 2 * traffic.LARGEST_STEP
        or not (texts.serving.most_at_once or texts.context.batch_invariant)
    ):
        return range(0)
    room = texts.longest // (texts.most_at_once if texts.serving.shares_context else 1)
    return range(-(-3 * step // (2 * waiting)), room - TOKENS + 1)


def long_step(texts: Texts) -> int:
    """A length at which a lone prompt is cut: a multiple of the step, or else one that any usual step divides."""
    room = texts.longest - 2 * 64
    if step := texts.serving.step_tokens:
        return step * -(-256 // step) if step * -(-256 // step) <= min(room, 2 * traffic.LARGEST_STEP) else 0
    return min(2 ** (room.bit_length() - 1), traffic.LARGEST_STEP) if room >= 256 else 0
