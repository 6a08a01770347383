"""A request, and its progress through the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    """Read `steps` next-token distributions after `prompt`, feeding `forced` tokens or else the greedy ones."""

    prompt: tuple[int, ...]
    steps: int
    forced: tuple[int, ...] = ()
    in_prefill: bool = False  # whether the forced tokens go in with the prompt, or one a step
    alternatives: tuple[int, ...] = ()  # further tokens to score at the first step
    stop: Callable[[list[int]], bool] | None = None
    unrounded: bool = False  # whether its logits stay in float32
    top: int = 0  # how many of the likeliest tokens to list at each step

    @property
    def cached_tokens(self) -> int:
        return len(self.prompt) + self.steps - 1  # the last token is never fed


@dataclass(eq=False)
class Sequence:
    job: Job
    tokens: list[int] = field(init=False)
    computed: int = 0  # tokens in the cache, once every scheduled step has run
    blocks: list[int] = field(default_factory=list)
    picks: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of the forced tokens, or else of the picks
    alternatives: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.tokens = [*self.job.prompt, *(self.job.forced[:-1] if self.job.in_prefill else ())]

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.picks) == self.job.steps

    @property
    def needs_steps(self) -> bool:
        return not self.stopped and self.computed < self.job.cached_tokens

    @property
    def decoding(self) -> bool:
        return self.computed > len(self.job.prompt) and not self.job.in_prefill

    def record(self, pick: int, logprob: float) -> None:
        job = self.job
        self.picks.append(pick)
        self.logprobs.append(logprob)
        self.stopped = job.stop is not None and job.stop(self.picks)
        if not job.in_prefill:
            self.tokens.append(job.forced[len(self.picks) - 1] if job.forced else pick)
