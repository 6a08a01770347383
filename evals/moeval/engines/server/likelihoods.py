"""The log-probabilities of given tokens, from a server that cannot be forced to produce them."""

import math
from collections.abc import Sequence

from moeval.engines.protocol import Generate, Reply, Score
from moeval.engines.server.client import Client
from moeval.engines.server.replies import Completion, Step
from moeval.errors import EngineError
from moeval.runs import UNKNOWN

_WINDOW = 32  # tokens asked for at once; those after a difference are wasted
_Read = list[tuple[int, float | None]]  # each position's pick and log-probability


async def by_echo(client: Client, request: Score) -> Reply:
    sent = request.prompt + request.tokens
    completion = await client.complete(sent, 1, echo=True, logprobs=1)
    steps = client.names.steps(completion)
    if len(steps) not in (len(sent), len(sent) + 1):
        raise EngineError(f"the server echoed {len(steps)} log-probabilities for a prompt of {len(sent)} tokens")
    scored = list(zip(request.tokens, steps[len(request.prompt) : len(sent)], strict=True))
    if any(step.logprob is None or (step.tokens and token not in step.tokens) for token, step in scored):
        raise EngineError("the server's echo does not score the tokens that it was sent; is the tokenizer its own?")
    return _reply([(_pick(step.best, token), step.logprob) for token, step in scored])


async def one_token_choices(client: Client, choices: Sequence[Score]) -> list[Reply]:
    """One generated token's list usually holds every letter, which spares a prefill for each."""
    steps = _generated(client, await client.complete(choices[0].prompt, 1, logprobs=client.top_logprobs))
    listed, best, lowest = (steps[0].listed, steps[0].best, steps[0].lowest) if steps else ({}, (), 0.0)
    answered = any(choice.tokens[0] in listed for choice in choices)
    replies = []
    for choice in choices:
        [token] = choice.tokens
        if client.echoes and not (token in listed and client.names.namesakes(token) == (token,)):
            replies.append(await by_echo(client, choice))
        else:
            value = listed.get(token, math.nextafter(lowest or 0.0, -math.inf))
            replies.append(Reply((_pick(best, token),), (value,), "scored" if answered else "length"))
    return replies


async def by_following(client: Client, request: Score) -> Reply:
    """Compares what the server generates, through the first token that differs, then resumes from `request`'s."""
    read: _Read = []
    while expected := request.tokens[len(read) : len(read) + _WINDOW]:
        prompt = request.prompt + request.tokens[: len(read)]
        if client.names.ends_inside_a_character(prompt):  # llama-server fails on the text that would follow
            read.append((UNKNOWN, None))
            continue
        completion = await client.complete(prompt, len(expected), logprobs=client.top_logprobs)
        read += _through_the_difference(client, completion, expected)
    return _reply(read)


async def trace(client: Client, request: Generate) -> Reply:
    """Greedy tokens with their log-probabilities, past end tokens: llama-server's own `ignore_eos` bans them."""
    read: _Read = []
    while (missing := request.max_tokens - len(read)) > 0:
        completion = await client.complete(request.prompt + _reply(read).tokens, missing, logprobs=1)
        steps = _generated(client, completion)
        if len(steps) != completion.usage.completion_tokens or any(len(step.tokens) != 1 for step in steps):
            raise EngineError("probes cannot be recorded from this server: it does not name every token it generates")
        read += [(step.tokens[0], step.logprob) for step in steps]
    return _reply(read)


def _through_the_difference(client: Client, completion: Completion, expected: Sequence[int]) -> _Read:
    """A position that the list leaves out stays unread: asking again would read it from a prefill."""
    if not completion.usage.completion_tokens and expected[0] == client.names.tokenizer.eos_token_id:
        return [(UNKNOWN, None)]  # a server need not count the end token
    steps = _generated(client, completion)
    whole = len(steps) == completion.usage.completion_tokens
    read: _Read = []
    for token, step in zip(expected, steps, strict=False):
        if token in step.tokens:
            read.append((token, step.logprob))
        # Of a character that spans tokens, llama-server lists only the last, which is then out of its place.
        elif whole or client.names.starts_a_character(step.tokens):
            value = step.listed.get(token, step.lowest) if client.names.namesakes(token) else None
            return [*read, (_pick(step.tokens, token), value)]
        else:
            break
    return read if whole or len(read) == len(expected) else [*read, (UNKNOWN, None)]


def _reply(read: _Read) -> Reply:
    unread = tuple(position for position, (_, value) in enumerate(read) if value is None)
    return Reply(tuple(pick for pick, _ in read), tuple(value or 0.0 for _, value in read), unread=unread)


def _generated(client: Client, completion: Completion) -> list[Step]:
    steps = client.names.steps(completion)
    if not (count := completion.usage.completion_tokens):
        raise EngineError("the server generated no token, and so listed no log-probabilities")
    # Only a character that spans tokens is a reason for a short list.
    excused = not completion.choice.text.isascii()
    if len(steps) > count or (len(steps) < count and not excused) or any(step.logprob is None for step in steps):
        raise EngineError(f"the server listed {len(steps)} log-probabilities for {count} generated tokens")
    return steps


def _pick(namesakes: tuple[int, ...], expected: int) -> int:
    if expected in namesakes:
        return expected
    return namesakes[0] if len(namesakes) == 1 else UNKNOWN
