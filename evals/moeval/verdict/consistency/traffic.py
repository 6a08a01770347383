"""The rounds that put probes under each condition. Each function returns none where the engine cannot be put there."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from moeval.formats.requests import Generate, Request, Sampling, Score, Tokens, common_prefix
from moeval.formats.serving import Conditions
from moeval.verdict.answers import may_sample
from moeval.verdict.consistency.texts import DECODED, Text, Texts

CROWDED_PREFIXES = 8192  # past this many cached tokens in a batch, servers attend to them in parts
LARGEST_STEP = 8192
_USUAL_STEP = 2048
_CROWD = 37  # requests; no power of two, so that a graph is padded
_SMALL_CACHE = 24576  # tokens; a larger one takes too many to flood
_CHUNKS = (56, 27, 100, 41)
_SHORT = 24


class Read(NamedTuple):
    """A request whose reply is compared."""

    text: Text
    request: Score


class Step(NamedTuple):
    conditions: Conditions
    asked: Sequence[Read | Request]


def _reads(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Read]:
    return [Read(probe, texts.score(probe, decode=decode)) for probe in probes]


def alone(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    return _singly(_reads(texts, probes, decode))


def half_in_prefill(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Each probe's first half goes in with its prompt, and the rest is compared."""
    reads = [Read(probe, texts.score(probe, decode=decode, start=len(probe.tokens[:DECODED]) // 2)) for probe in probes]
    return _singly(reads)


def small_batches(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Decode steps of two and three tokens. A probe is its batch's last row, beside any padding."""
    steps = []
    for index, start in enumerate(range(0, len(probes), 2)):
        reads = _reads(texts, probes[start : start + 2], decode)
        steps.append(Step(Conditions(), [*_runners(texts, 3 - index % 2 - len(reads)), *reads]))
    return steps


def tiny_steps(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """The prompt comes from the cache, since it would take hundreds of such steps."""
    steps = []
    for index, read in enumerate(_reads(texts, probes, decode)):
        steps.append(Step(Conditions(cache="new"), [texts.read_only(read.text.prompt)]))
        steps.append(Step(Conditions(cache="same", step_tokens=3 - index % 3), [read]))
    return steps


def cached_at_edge(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """A prompt that looks like the probe's is cached first, for a cache whose keys leave some of the tokens out."""
    cuts = [_edge(texts, probe, index) for index, probe in enumerate(probes)]
    steps = _cached(texts, probes, decode, cuts)
    alike = [texts.read_only(_lookalike(probe.prompt, cut)) for probe, cut in zip(probes, cuts, strict=True)]
    return [step._replace(asked=[first, *step.asked]) for step, first in zip(steps, alike, strict=True)]


def cached_off_edge(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Half of them leave 1 to 3 tokens to compute, where the cache holds single tokens."""
    cuts = []
    for index, probe in enumerate(probes):
        last, mid_block = len(probe.prompt) - 1, _edge(texts, probe, index) + texts.block // 2
        cut = min(mid_block, last) if index % 2 else last - index // 2 % 3
        cuts.append(cut if cut % texts.block else cut + 1 if cut < last else cut - 1)
    return _cached(texts, probes, decode, cuts)


def cached_answer(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """As in a chat's next turn, the prompt holds tokens that decode left in the cache."""
    steps = []
    for probe in probes:
        earlier = Score(probe.prompt, probe.tokens[: _answered(probe)], decode=True)
        read = Read(probe, texts.score(probe, decode=decode, start=_answered(probe)))
        steps.append(Step(Conditions(at_once=1, cache="new"), [earlier, read]))
    return steps


def short_of_an_edge(texts: Texts, probe: Text) -> Text:
    """The probe, lengthened if need be so that its earlier answer completes a block."""
    more = -(len(probe.prompt) + _answered(probe) * 3 // 4) % texts.block
    if not more or texts.block < _answered(probe) or probe.length + more > texts.longest:
        return probe
    return Text(f"{probe.id} short of an edge", texts.passage(more + 1, 0) + probe.prompt[1:], probe.tokens)


def capped_chunks(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    reads = enumerate(_reads(texts, probes, decode))
    return [Step(Conditions(step_tokens=_CHUNKS[index % len(_CHUNKS)]), [read]) for index, read in reads]


def cut_by_a_full_step(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Others fill a step up to the midst of the probe's scored tokens."""
    steps = []
    for index, read in enumerate(_reads(texts, probes, decode)):
        cut = len(read.text.prompt) + len(read.text.tokens) // (2 + index % 4)
        steps.append(Step(Conditions(), [*texts.fillers(-cut % (texts.serving.step_tokens or 1)), read]))
    return steps


def overflowing_steps(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Nothing orders a server's requests. So a probe's copies are more than a step holds, and its end cuts one."""
    reads = _reads(texts, probes, decode)
    filling = [reads[0], *reads]  # the first to arrive find the server idle, and may run at once
    copies = [[read] * (step_to_fill(texts) // len(read.text.prompt) + 1) for read in filling]
    return [Step(Conditions(), list(itertools.chain(*copies)))]


def step_to_fill(texts: Texts) -> int:
    return texts.serving.step_tokens or LARGEST_STEP


def crowd_in_prefill(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """The probes end a step that is one token short of full, so that none is cut, where its size is known."""
    room = min(texts.serving.step_tokens or _USUAL_STEP, LARGEST_STEP) - 1
    together = max(room // max(probe.length - 1 for probe in probes), 1) if texts.serving.step_tokens else len(probes)
    steps = []
    for start in range(0, len(probes), together):
        group = probes[start : start + together]
        fillers = texts.fillers(max(room - sum(probe.length - 1 for probe in group), 0))
        steps.append(Step(Conditions(), [*fillers, *_reads(texts, group, decode)]))
    return steps


def crowd_in_decode(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    runners = _runners(texts, max(min(_CROWD, 3 * texts.most_at_once) - len(probes), 0))
    return [Step(Conditions(), _spread(runners, _reads(texts, probes, decode)))]


def cached_crowd(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """The others share one long prefix."""
    cuts = [_edge(texts, probe, index) for index, probe in enumerate(probes)]
    shared = texts.passage(texts.filler_length - _SHORT // 2, 0)
    hit = len(shared) // texts.block * texts.block or len(shared)
    prompts = [shared + texts.passage(2 + i % 11, i)[1:] for i in range((CROWDED_PREFIXES - sum(cuts)) // hit + 1)]
    others = [_runner(texts, prompt) for prompt in prompts]
    primed = [shared, *(_parting(probe.prompt, cut) for probe, cut in zip(probes, cuts, strict=True))]
    return [
        Step(Conditions(cache="new"), [*map(texts.read_only, primed)]),
        Step(Conditions(cache="same"), _spread(others, _reads(texts, probes, decode))),
    ]


def evicted(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Others push about half of the probes' prompts out of the cache, which then may not hold them all."""
    prompts = sorted(probe.prompt for probe in probes)
    shared = sum(len(common_prefix(*pair)) for pair in itertools.pairwise(prompts))
    held, size = sum(map(len, prompts)) - shared, texts.serving.cache_tokens or 0
    if texts.serving.takes_caps:
        size = min(size, max(held, texts.filler_length + 1, *(probe.length for probe in probes)))
    elif not 0 < size <= _SMALL_CACHE:
        return []
    first = [*map(texts.read_only, prompts), *texts.fillers(max(size - held // 2, 0))]
    return [
        Step(Conditions(at_once=1, cache="new", cache_tokens=size), first),
        Step(Conditions(cache="same", cache_tokens=size), _reads(texts, probes[::-1], decode)),
    ]


def neighbours(texts: Texts, probes: Sequence[Text], decode: bool) -> list[Step]:
    """Short requests of every kind come before each probe and end before it, so that it takes over their rows."""
    context = texts.context
    others: list[Request] = []
    for index in range(max(6 * len(probes), 24)):
        prompt, kind = texts.passage(_SHORT - index % 7, index), index % 6
        other = Generate(prompt, 1 + 7 * index % 19, stop=("\n",) * (kind == 0))
        if kind in (2, 5) and context.capabilities.restricts_tokens:
            other = replace(other, allowed=prompt[-1:])
        elif kind == 3 and may_sample(context):
            other = replace(other, sampling=Sampling(0.7, top_k=3, seed=index))
        scores = kind == 1 and "prefill" in context.capabilities.phases
        others.append(Score(prompt, probes[0].tokens[: 2 + index % 9], top=index % 5) if scores else other)
    return [Step(Conditions(varied=True), _spread(others, _reads(texts, probes, decode)))]


def _singly(reads: Sequence[Read]) -> list[Step]:
    return [Step(Conditions(cache="new" if read.text.long else "none"), [read]) for read in reads]


def _cached(texts: Texts, probes: Sequence[Text], decode: bool, cuts: Sequence[int]) -> list[Step]:
    pairs = zip(_reads(texts, probes, decode), cuts, strict=True)
    conditions = Conditions(at_once=1, cache="new")
    return [Step(conditions, [texts.read_only(_parting(read.text.prompt, cut)), read]) for read, cut in pairs]


def _edge(texts: Texts, probe: Text, index: int) -> int:
    """One of the last block edges in the prompt, if it has any."""
    last = (len(probe.prompt) - 1) // texts.block
    return max(last - index % 3 * (texts.block <= 32), min(last, 1)) * texts.block


def _parting(prompt: Tokens, cut: int) -> Tokens:
    """A prompt that shares exactly `cut` tokens with `prompt`, and ends as that does."""
    cut = max(cut, 1)
    tails = (prompt[-count:] for count in range(4, len(prompt)))
    return prompt[:cut] + next((tail for tail in tails if tail[:1] != prompt[cut : cut + 1]), ())


def _lookalike(prompt: Tokens, cut: int) -> Tokens:
    """The same prompt, but for its second quarter, which is reversed."""
    start, end = max(min(cut, len(prompt) // 4), 1), len(prompt) // 2
    return prompt[:start] + prompt[start:end][::-1] + prompt[max(start, end) :]


def _answered(probe: Text) -> int:
    return max(len(probe.tokens[:DECODED]) * 5 // 8, 1)


def _runner(texts: Texts, prompt: Tokens) -> Request:
    """A request that stays in the batch for as long as a probe."""
    return (
        Generate(prompt, min(DECODED, texts.longest - len(prompt)), ignore_eos=True)
        if texts.decodes
        else texts.read_only(prompt)
    )


def _runners(texts: Texts, count: int) -> list[Request]:
    return [_runner(texts, texts.passage(_SHORT - i % 7, i)) for i in range(count)]


def _spread(others: Sequence[Request], reads: Sequence[Read]) -> list[Read | Request]:
    """Each read follows its share of the others."""
    ends = [len(others) * place // len(reads) for place in range(len(reads) + 1)]
    return [each for place, read in enumerate(reads) for each in (*others[ends[place] : ends[place + 1]], read)]
