"""The log-probabilities of given tokens, from a server that cannot be forced to produce them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moeval.engines.server.client import Client
from moeval.engines.server.dialects.protocol import Completion, Query
from moeval.engines.server.steps import Position
from moeval.formats.requests import Generate, Reply, Score
from moeval.formats.run import UNKNOWN
from moeval.util.errors import EngineError

_WINDOW = 32  # tokens asked for at once; those after a difference are wasted
_CLEAR_LEAD = 1.0  # nats; rounding does not give a wrong token such a lead over all others together
_FLAT = math.log(0.05)  # few positions have no likelier token
_LEAST_REMAINDER = 1e-6  # of probability, below which float32 cannot tell
_NOTHING = Position((), None)


class _Read(NamedTuple):
    pick: int = UNKNOWN
    logprob: float | None = None
    step: Position = _NOTHING


async def by_echo(client: Client, request: Score) -> Reply:
    listed = max(1, min(request.top, client.top_scored))
    query = Query(request.prompt + request.tokens, listed=listed, scored=len(request.tokens), scoring=client.scoring)
    scored = list(zip(request.tokens, (await client.complete(query)).steps, strict=True))
    if any(step.logprob is None or step.tokens != (token,) for token, step in scored):
        raise EngineError("the server's echo does not score the tokens that it was sent; is the tokenizer its own?")
    return _reply([_Read(_pick(step.likeliest(), token), step.logprob, step) for token, step in scored], request.top)


async def one_token_choices(client: Client, choices: Sequence[Score]) -> list[Reply]:
    """One generated token's list usually holds every letter, which spares a prefill for each."""
    [step] = _generated(await client.complete(Query(choices[0].prompt, listed=client.top_logprobs))) or [_NOTHING]
    entries = [step.find(choice.tokens[0]) for choice in choices]
    lowest = min((value for value in (step.edge, step.logprob) if value is not None), default=0.0)
    replies = []
    for choice, entry in zip(choices, entries, strict=True):
        if client.scoring and not (entry and entry.certain):
            replies.append(await by_echo(client, choice))
        else:
            value = entry.logprob if entry else math.nextafter(lowest, -math.inf)
            picks, top = (_pick(step.likeliest(), choice.tokens[0]),), (step.top(choice.top),) if choice.top else ()
            replies.append(Reply(picks, (value,), "scored" if any(entries) else "length", top=top))
    return replies


async def by_following(client: Client, request: Score) -> Reply:
    """Compares what the server generates, through the first token that differs, then resumes from `request`'s."""
    read: list[_Read] = []
    while expected := request.tokens[len(read) : len(read) + _WINDOW]:
        prompt = request.prompt + request.tokens[: len(read)]
        if client.names.ends_inside_a_character(prompt):  # llama-server fails on the text that would follow
            read.append(_Read())
            continue
        completion = await client.complete(Query(prompt, len(expected), listed=client.top_logprobs))
        read += _through_the_difference(client, completion, expected)
    return _reply(await _tightened(client, request, read) if client.scoring else read, request.top)


async def trace(client: Client, request: Generate) -> Reply:
    """Greedy tokens with their log-probabilities, past end tokens: llama-server's own `ignore_eos` bans them."""
    read: list[_Read] = []
    while (missing := request.max_tokens - len(read)) > 0:
        completion = await client.complete(Query(request.prompt + _reply(read).tokens, missing, listed=1))
        steps = _generated(completion)
        unnamed = completion.trimmed_end is not None or any(len(step.tokens) != 1 for step in steps)
        if unnamed or len(steps) != completion.completion_tokens:
            raise EngineError("probes cannot be recorded from this server: it does not name every token it generates")
        read += [_Read(step.tokens[0], step.logprob) for step in steps]
    return _reply(read)


async def _tightened(client: Client, request: Score, read: list[_Read]) -> list[_Read]:
    """A probe's token may truly lie far below the list. A prefill can lower such a bound, but never raise it."""
    positions = enumerate(zip(request.tokens, read, strict=True))
    bounds = {at: seen.logprob for at, (token, seen) in positions if seen.logprob and not seen.step.find(token)}
    if not bounds:
        return read
    exact = (await by_echo(client, Score(request.prompt, request.tokens))).logprobs
    return [seen._replace(logprob=min(bounds[at], exact[at])) if at in bounds else seen for at, seen in enumerate(read)]


def _through_the_difference(client: Client, completion: Completion, expected: Sequence[int]) -> list[_Read]:
    """A position that the list leaves out stays unread: asking again would read it from a prefill."""
    if not completion.completion_tokens and completion.trimmed_end is None and expected[0] in client.end_tokens:
        return [_Read()]  # a server need not count the end token
    steps = _generated(completion)
    whole = len(steps) == completion.completion_tokens
    read: list[_Read] = []
    for token, step in zip(expected, steps, strict=False):
        if step.tokens == (token,):
            read.append(_Read(token, step.logprob, step))
        elif token in step.tokens:
            if not client.names.spell_the_start(expected[: len(read) + 1], completion.text):
                return [*read, _Read(step=step)]  # it may have been a namesake, and what follows has another context
            read.append(_Read(token, step.logprob, step))
        # Of a character that spans tokens, llama-server lists only the last, which is then out of its place.
        elif whole or client.names.starts_a_character(step.tokens):
            return [*read, _Read(_pick(step.tokens, token), _passed_over(client, step, token), step)]
        else:
            break
    if len(read) == len(expected) or (whole and read and read[-1].pick in client.end_tokens):
        return read
    return [*read, _Read(completion.trimmed_end if whole and completion.trimmed_end is not None else UNKNOWN)]


def _passed_over(client: Client, step: Position, token: int) -> float | None:
    """The value of a token that the server did not pick; if it is not listed, the most that it can be."""
    if entry := step.find(token):
        return entry.logprob if entry.certain else None
    if client.names.is_fragment(token) and not (step.tokens and all(entry.tokens for entry in step.listed)):
        return None  # it may be there under a name that says nothing
    if len(step.listed) > 1:
        return step.edge
    # The pick's own value is no stand-in, and bounds the token's usefully only if it is very high or very low.
    picked = min(step.logprob or 0.0, 0.0)
    remainder = math.log(max(-math.expm1(picked), _LEAST_REMAINDER))
    return min(picked, remainder) if remainder < picked - _CLEAR_LEAD or picked < _FLAT else None


def _reply(read: Sequence[_Read], top: int = 0) -> Reply:
    return Reply(
        tuple(position.pick for position in read),
        tuple(position.logprob or 0.0 for position in read),
        unread=tuple(index for index, position in enumerate(read) if position.logprob is None),
        top=tuple(position.step.top(top) for position in read) if top else (),
    )


def _generated(completion: Completion) -> Sequence[Position]:
    steps, count = completion.steps, completion.completion_tokens
    if not count and completion.trimmed_end is None:
        raise EngineError("the server generated no token, and so listed no log-probabilities")
    # Only a character that spans tokens is a reason for a short list.
    excused = not completion.text.isascii()
    if len(steps) > count or (len(steps) < count and not excused) or any(step.logprob is None for step in steps):
        raise EngineError(f"the server listed {len(steps)} log-probabilities for {count} generated tokens")
    return steps


def _pick(namesakes: tuple[int, ...], expected: int) -> int:
    if expected in namesakes:
        return expected
    return namesakes[0] if len(namesakes) == 1 else UNKNOWN
