"""The run file: what one engine answered, item by item."""

import pathlib
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from moeval import toplists
from moeval.files import read_text
from moeval.precision import Precision
from moeval.schema import Frozen, parse_json, refuse_newer_format
from moeval.tasks.spec import ItemId, Protocol

Path = Literal["prefill", "decode"]
PATHS: tuple[Path, ...] = ("prefill", "decode")
Share = Annotated[float, Field(ge=0, le=1)]
UNKNOWN = -1  # in place of a pick that the engine did not reveal
UNSEEN_WEIGHTS = "unseen"  # in place of a fingerprint
MAX_BYTES = 2**30
BLOCK_FP8_OF_EXPERTS = "routed experts to FP8 in 128×128 blocks, each scaled by its largest value"


class Item(Frozen):
    id: ItemId
    prompt_hash: str
    tokens_hash: str
    gold_hash: str | None = None  # of the answer that it was scored against
    score: Share
    metrics: dict[str, float]
    finish_reason: Literal["stop", "length", "scored"]
    truncated: bool = False  # whether its prompt lost its start to max_prompt_tokens
    text: str | None = None
    choices: list[float] | None = None


class Reading(Frozen):
    """A probe's tokens as the engine scored them on one path, and the token it would have picked at each."""

    id: str
    path: Path
    logprobs: list[float]
    picks: list[int]
    unread: list[int] = []  # positions whose log-probability the engine did not reveal
    unrounded: bool = False  # whether the engine kept its logits in float32
    top: str | None = None  # the likeliest tokens at each position, packed
    among_items: bool = False  # whether it was scored in the task's own batches

    @model_validator(mode="after")
    def _aligned(self) -> "Reading":
        if self.top is not None and toplists.positions(self.top) != len(self.logprobs):
            raise ValueError("corrupt: its columns differ in length")
        return self


class TaskRun(Frozen):
    protocol: Protocol
    score: float | None  # None when only probes ran
    metrics: dict[str, float] = {}
    chance: float = 0.0
    items: list[Item]
    readings: list[Reading] = []
    quantiser: str | None = None  # how the engine rounded the weights as it loaded them, if it says
    tokens: int = 0  # in all prompts and answers, before any prefix sharing

    @model_validator(mode="after")
    def _consistent(self) -> "TaskRun":
        if len({item.id for item in self.items}) < len(self.items):
            raise ValueError("an item is listed twice")
        if (self.score is None) == bool(self.items):
            raise ValueError("a score and its items go together")
        if self.score is not None and abs(self.score - 100 * fmean(item.score for item in self.items)) > 1e-6:
            raise ValueError("its score is not the mean of its items: it is corrupt or edited")
        return self


class EngineReport(Frozen):
    name: str
    device: str
    requested: dict[str, Any] = {}
    settings: dict[str, Any] = {}  # those that took effect
    counters: dict[str, int] = {}
    not_exercised: list[str] = []


class Provenance(Frozen):
    date: str
    commit: str | None
    weights: str
    versions: dict[str, str]


class Run(Frozen):
    format: Literal[1, 2, 3] = 3  # each adds optional fields
    model: str
    precision: Precision
    engine: EngineReport
    fault: str | None = None
    provenance: Provenance
    seconds: float  # in the engine, loading aside
    tasks: dict[str, TaskRun]

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        return refuse_newer_format(data, 3)


def values_of(metrics: dict[str, float], chosen: str) -> list[float]:
    """`chosen` is METRIC,FILTER, or METRIC for all its filters: strict and flexible match, for GSM8K."""
    return [value for name, value in metrics.items() if chosen in (name, name.partition(",")[0])]


def read_run(path: pathlib.Path) -> Run:
    return parse_json(Run, read_text(path, MAX_BYTES), str(path))
