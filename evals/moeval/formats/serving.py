"""How an engine batches and caches, and the conditions under which a round of requests is to run."""

from dataclasses import dataclass
from typing import Literal

# With speculation. `answer_tokens` leaves out each answer's first, and `probe_drafts` are those that probes accepted.
DraftCounterName = Literal["answer_tokens", "draft_tokens", "accepted_tokens", "probe_drafts"]
# Running totals, of which an engine gives those that it has.
CounterName = Literal["steps", "decoded_tokens", "cached_tokens", "chunks", "evictions", DraftCounterName]
Counters = dict[CounterName, int]


@dataclass(frozen=True)
class Serving:
    """None stands for what the engine does not reveal."""

    context: int | None = None  # the most tokens that a request may come to hold
    block_tokens: int | None = None
    step_tokens: int | None = None  # the most in one forward pass
    cache_tokens: int | None = None
    most_at_once: int | None = None  # requests
    shares_context: bool = False  # those that run together may have to fit in one context
    prefix_caching: bool | None = None
    caches_scored_prompts: bool = False  # scoring in prefill takes a prefix from the cache too
    takes_caps: bool = False  # on a step and on the cache; it also fills its steps in the order of the requests
    drafter: str | None = None  # the engine, with those of its settings that change acceptance length


@dataclass(frozen=True)
class Conditions:
    """An engine meets those that it can."""

    at_once: int | None = None  # the requests go in groups of this many, and otherwise all together
    # The prefixes that they may reuse: none; each other's; or also those since the last "new".
    cache: Literal["none", "new", "same"] = "none"
    step_tokens: int | None = None
    cache_tokens: int | None = None
    varied: bool = False  # nothing reads what is generated, so it may be with penalties, masks and the like
