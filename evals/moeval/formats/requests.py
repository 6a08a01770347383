"""What the gate asks of an engine. Everything is token ids, so every engine sees the same prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Tokens = tuple[int, ...]
Advance = Callable[[int], None]  # called with the number of requests that have just finished


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: temperature, top-k, top-p."""

    temperature: float = 1.0  # above 0
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0
    unset: bool = False  # send none of these, so that a server's own defaults apply


@dataclass(frozen=True)
class Generate:
    """Continue `prompt`, until an end token, a stop string or `max_tokens`."""

    prompt: Tokens
    max_tokens: int
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    # Each of these is set only for an engine whose capabilities say that it takes it.
    sampling: Sampling | None = None  # None is greedy
    top: int = 0  # list this many of the likeliest tokens at each position
    allowed: Tokens = ()  # if any, the only tokens that may be chosen


@dataclass(frozen=True)
class Score:
    """Give the log-probability of each of `tokens` after `prompt`: in one prefill, or forced through decode."""

    prompt: Tokens
    tokens: Tokens
    decode: bool = False
    probe: bool = False  # each token's value counts; for a task's choices, only their sum does
    unrounded: bool = False  # if the engine can, it should keep the logits in float32
    top: int = 0  # if the engine can, it should list this many of the likeliest tokens at each position


Request = Generate | Score


@dataclass(frozen=True)
class Reply:
    tokens: Tokens  # the engine's chosen token at each position, also for Score
    logprobs: tuple[float, ...]  # of the generated tokens, or of the scored ones
    finish_reason: Literal["stop", "length", "scored"] = "scored"
    text: str | None = None  # in place of both tuples, from an engine that generates only text
    unread: tuple[int, ...] = ()  # positions of a probe whose log-probability the engine did not reveal
    unrounded: bool = False  # the logits were never rounded below float32, so a lower noise floor applies
    # For each position, the likeliest tokens with their log-probabilities; empty where the engine listed none.
    # If some listed tokens cannot be identified, the key -1 holds the highest of their values.
    top: tuple[Mapping[int, float], ...] = ()
    declined: str | None = None  # why a server would not serve a Generate with `top` or `allowed`; its text is empty


def length(request: Request) -> int:
    """The most tokens that a request can come to hold."""
    return len(request.prompt) + (request.max_tokens if isinstance(request, Generate) else len(request.tokens))


def common_prefix(a: Tokens, b: Tokens) -> Tokens:
    return a[: next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))]


def share_forward_passes(requests: Sequence[Request]) -> list[list[int]]:
    """Indices of requests that one pass can answer, such as the four letters of an MMLU item."""
    groups: dict[Any, list[int]] = {}
    for index, request in enumerate(requests):
        one_token = isinstance(request, Score) and len(request.tokens) == 1 and not request.decode
        groups.setdefault(request.prompt if one_token else index, []).append(index)
    return list(groups.values())
