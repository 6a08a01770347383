"""The run file: what one engine answered, item by item."""

from typing import Any, Literal

from pydantic import model_validator

from moeval.precision import Precision
from moeval.schema import Frozen, refuse_newer_format
from moeval.tasks.spec import Protocol

Path = Literal["prefill", "decode"]


class Item(Frozen):
    id: str
    prompt_hash: str
    tokens_hash: str
    score: float
    metrics: dict[str, float]
    finish_reason: Literal["stop", "length", "scored"]
    text: str | None = None
    choices: list[float] | None = None


class Reading(Frozen):
    """A probe's tokens as the engine scored them on one path, and the token it would have picked at each."""

    id: str
    path: Path
    logprobs: list[float]
    picks: list[int]


class TaskRun(Frozen):
    protocol: Protocol
    score: float | None  # None when only probes ran
    metrics: dict[str, float] = {}
    chance: float = 0.0
    items: list[Item]
    readings: list[Reading] = []
    tokens: int = 0  # in all prompts and answers, before any prefix sharing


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
    format: Literal[1] = 1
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
        return refuse_newer_format(data, 1)
