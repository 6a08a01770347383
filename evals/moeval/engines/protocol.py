"""What the gate asks of an engine. Everything is token ids, so every engine sees the same prompts."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from moeval.models import Checkpoint
from moeval.precision import Precision
from moeval.runs import EngineReport
from moeval.schema import parse
from moeval.settings import merge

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
    probe: bool = False  # each token's value counts; for a task's choices, only their sum does
    unrounded: bool = False  # if the engine can, it should keep the logits in float32
    top: int = 0  # if the engine can, it should list this many of the likeliest tokens at each position


Request = Generate | Score


@dataclass(frozen=True)
class Reply:
    tokens: Tokens  # the engine's own pick at each position, also for Score
    logprobs: tuple[float, ...]  # of the generated tokens, or of the scored ones
    finish_reason: Literal["stop", "length", "scored"] = "scored"
    text: str | None = None  # in place of both tuples, from an engine that generates only text
    unread: tuple[int, ...] = ()  # positions of a probe whose log-probability the engine did not reveal
    unrounded: bool = False  # the logits were never rounded below float32, so a smaller healthy distance applies
    # For each position, the likeliest tokens with their log-probabilities; empty where the engine listed none.
    # If some listed tokens cannot be identified, the key -1 holds the highest of their values.
    top: tuple[Mapping[int, float], ...] = ()


class Session(Protocol):
    """A loaded model. One that cannot score probes on both paths lists those it can in `drift_paths`."""

    max_length: int

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]: ...

    def report(self) -> EngineReport: ...


class Engine(Protocol):
    """A picklable description of an engine. A subclass need only define `open`."""

    name: str = "custom"
    settings: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        self.settings = merge(settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.settings.items())})"

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return type(self)(**merge(defaults, self.settings))

    def precision(self, checkpoint: Checkpoint) -> Precision:
        """As the settings declare it, and otherwise as the checkpoint's files say. An algorithm of None means none."""
        declared = {key: value for key, value in self.settings.items() if key in Precision.model_fields}
        precision = parse(Precision, checkpoint.algorithms | declared, self.name)
        return precision.model_copy(update={"dtype": checkpoint.dtype}) if precision.dtype == "auto" else precision

    @abstractmethod
    def open(
        self, checkpoint: Checkpoint, *, strict: bool, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        """Load the model. If `strict`, raise Unavailable rather than fall back from a named setting."""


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
