"""What the gate asks of an engine. Everything is token ids, so every engine sees the same prompts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from moeval.models import Checkpoint
from moeval.precision import Precision
from moeval.runs import EngineReport

Tokens = tuple[int, ...]
Advance = Callable[[int], None]  # called with the number of requests that have just finished


@dataclass(frozen=True)
class Generate:
    """Continue `prompt` greedily, until an end token, a stop string or `max_tokens`."""

    prompt: Tokens
    max_tokens: int
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Score:
    """Give the log-probability of each of `tokens` after `prompt`: in one prefill, or forced through decode."""

    prompt: Tokens
    tokens: Tokens
    decode: bool = False


Request = Generate | Score


@dataclass(frozen=True)
class Reply:
    tokens: Tokens  # the engine's own pick at each position, also for Score
    logprobs: tuple[float, ...]  # of the generated tokens, or of the scored ones
    finish_reason: Literal["stop", "length", "scored"] = "scored"


class Session(Protocol):
    """A loaded model."""

    max_length: int

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]: ...

    def report(self) -> EngineReport: ...


class Engine(Protocol):
    """A picklable description of an engine."""

    name: str
    settings: dict[str, Any]

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Engine": ...

    def precision(self, checkpoint: Checkpoint) -> Precision: ...

    def open(
        self, checkpoint: Checkpoint, *, strict: bool, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        """Load the model. If `strict`, raise Unavailable rather than fall back from a named setting."""


def length(request: Request) -> int:
    """The most tokens that a request can come to hold."""
    return len(request.prompt) + (request.max_tokens if isinstance(request, Generate) else len(request.tokens))


def share_forward_passes(requests: Sequence[Request]) -> list[list[int]]:
    """Indices of requests that one pass can answer, such as the four letters of an MMLU item."""
    groups: dict[Any, list[int]] = {}
    for index, request in enumerate(requests):
        one_token = isinstance(request, Score) and len(request.tokens) == 1 and not request.decode
        groups.setdefault(request.prompt if one_token else index, []).append(index)
    return list(groups.values())
