"""The evidence behind a row: every item's score, and the drift probes. It holds no data set text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, model_validator

from moeval.references.rows import Row
from moeval.runs import EngineReport, Item, Provenance, Share
from moeval.schema import Frozen, refuse_newer_format
from moeval.tasks.subsets import split_id

DIGEST_LENGTH = 8
Digest = Annotated[str, Field(min_length=DIGEST_LENGTH)]  # an empty one would match every prompt


class Columns(Frozen):
    """One leaf task's items."""

    rows: list[int]
    scores: list[Share]
    digests: list[Digest]

    @model_validator(mode="after")
    def _aligned(self) -> "Columns":
        if not len(self.rows) == len(set(self.rows)) == len(self.scores) == len(self.digests):
            raise ValueError("corrupt: its columns differ in length, or a row is listed twice")
        return self


class Distances(Frozen):
    healthy: NonNegativeFloat
    healthy_odds: NonNegativeFloat | None = None


class Probe(Frozen):
    id: str
    digest: Digest
    tokens: list[int]
    logprobs: list[float]
    rivals: list[list[int]]  # the runners-up at each position, best first
    rival_gaps: list[list[float]]  # how many nats each lies below the chosen token
    healthy: NonNegativeFloat  # mean absolute change under healthy implementations
    healthy_odds: NonNegativeFloat | None = None  # the same in log-odds, where it was measured
    unrounded: Distances | None = None  # both again, where those implementations keep their logits in float32

    @model_validator(mode="after")
    def _aligned(self) -> "Probe":
        if not 0 < len(self.tokens) == len(self.logprobs) == len(self.rivals) == len(self.rival_gaps):
            raise ValueError("corrupt: its columns are empty or differ in length")
        return self


class Coverage(Frozen):
    """Of (MoE layer, expert) pairs, by the probes' scored tokens."""

    total: int
    never_reached: list[tuple[int, int]]


class Probes(Frozen):
    dtype: str  # of the run that the log-probabilities come from
    asked_for: int  # the count before probes were added for length and coverage
    healthy_from: list[str]
    healthy_p99: NonNegativeFloat
    coverage: Coverage | None
    probes: Annotated[list[Probe], Field(min_length=2)]

    @property
    def healthy_unrounded(self) -> float | None:
        distances = [probe.unrounded.healthy for probe in self.probes if probe.unrounded]
        return fmean(distances) if distances else None


class Stored(NamedTuple):
    score: float
    digest: str


class Evidence(Frozen):
    format: Literal[1, 2] = 2  # 2 adds a probe's `unrounded`
    engine: EngineReport
    provenance: Provenance
    items: Annotated[dict[str, Columns], Field(min_length=1)]
    drift: Probes | None

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        return refuse_newer_format(data, 2)

    @property
    def score(self) -> float:
        return 100 * fmean(item.score for item in self.by_id.values())

    @cached_property
    def by_id(self) -> dict[str, Stored]:
        return {
            f"{leaf}/{row}": Stored(score, digest)
            for leaf, columns in self.items.items()
            for row, score, digest in zip(columns.rows, columns.scores, columns.digests, strict=True)
        }


@dataclass(frozen=True)
class Reference:
    row: Row
    location: str  # file and line
    evidence: Evidence | None = None
    answers: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def probes(self) -> list[Probe]:
        return self.evidence.drift.probes if self.evidence and self.evidence.drift else []


def to_columns(items: Sequence[Item]) -> dict[str, Columns]:
    leaves: dict[str, Columns] = {}
    for item in items:
        leaf, row = split_id(item.id)
        columns = leaves.setdefault(leaf, Columns(rows=[], scores=[], digests=[]))
        columns.rows.append(row)
        columns.scores.append(item.score)
        columns.digests.append(item.tokens_hash[:DIGEST_LENGTH])
    return leaves
