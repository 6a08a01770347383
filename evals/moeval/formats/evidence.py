"""The evidence behind a row: every item's score, and the drift probes. It holds no data set text."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeFloat, model_validator

from moeval.formats import top_k
from moeval.formats.item_ids import split_id
from moeval.formats.row import Row
from moeval.formats.run import EngineReport, Item, ItemScore, Provenance
from moeval.formats.top_k import COMPARED
from moeval.util.schema import Frozen, Versioned, stored_as

if TYPE_CHECKING:
    from moeval.formats.checkpoint_probes import Calibrated

DIGEST_LENGTH = 8
GOLD_LENGTH = 3  # an edit to one answer in 4,096 goes unseen, and one item moves no verdict far
Floor = TypeVar("Floor", "NoiseFloor", "Probe")
Digest = Annotated[str, Field(min_length=DIGEST_LENGTH)]  # an empty one would match every prompt


class Columns(Frozen):
    """One leaf task's items."""

    rows: list[int]
    scores: list[ItemScore]
    digests: list[Digest]
    golds: str | None = None  # the digests of the gold answers, one after another

    @model_validator(mode="after")
    def _aligned(self) -> "Columns":
        if not len(self.rows) == len(set(self.rows)) == len(self.scores) == len(self.digests):
            raise ValueError("corrupt: its columns differ in length, or a row is listed twice")
        if self.golds is not None and len(self.golds) != GOLD_LENGTH * len(self.rows):
            raise ValueError("corrupt: its columns differ in length")
        return self

    def gold(self, index: int) -> str | None:
        return self.golds and self.golds[GOLD_LENGTH * index : GOLD_LENGTH * (index + 1)]


class NoiseFloor(Frozen):
    """The mean absolute change under healthy implementations, on each scale where it is known."""

    floor_logprob: Annotated[NonNegativeFloat, stored_as("healthy")]
    floor_log_odds: Annotated[NonNegativeFloat | None, stored_as("healthy_odds")] = None
    floor_top_k: Annotated[NonNegativeFloat | None, stored_as("healthy_top")] = None


def _widened(floor: Floor, factor: float) -> Floor:
    own = {name: getattr(floor, name) for name in NoiseFloor.model_fields}
    return floor.model_copy(update={name: value * factor for name, value in own.items() if value is not None})


class Probe(Frozen):
    id: str
    digest: Digest
    tokens: list[int]
    logprobs: list[float]
    top: str | None = None  # the likeliest tokens at each position, packed
    alternatives: Annotated[
        list[list[int]], stored_as("rivals")
    ] = []  # where there is no `top`: the runners-up at each position, best first
    alternative_gaps: Annotated[
        list[list[float]], stored_as("rival_gaps")
    ] = []  # how many nats each lies below the chosen token
    floor_logprob: Annotated[NonNegativeFloat, stored_as("healthy")]
    floor_log_odds: Annotated[NonNegativeFloat | None, stored_as("healthy_odds")] = None
    floor_top_k: Annotated[NonNegativeFloat | None, stored_as("healthy_top")] = None
    float32_floor: Annotated[NoiseFloor | None, stored_as("unrounded")] = (
        None  # where healthy implementations keep their logits in float32
    )
    other_recipe: NoiseFloor | None = None  # where one quantises the weights in another way than the reference

    @model_validator(mode="after")
    def _aligned(self) -> "Probe":
        count = len(self.tokens)
        lists = count if self.top is None else top_k.positions(self.top)
        paired = list(map(len, self.alternatives)) == list(map(len, self.alternative_gaps))
        if not (paired and 0 < count == len(self.logprobs) == lists == (len(self.alternatives) or count)):
            raise ValueError("corrupt: its columns are empty or differ in length")
        return self

    @property
    def noise_floor(self) -> NoiseFloor:
        return NoiseFloor(
            floor_logprob=self.floor_logprob, floor_log_odds=self.floor_log_odds, floor_top_k=self.floor_top_k
        )


class Coverage(Frozen):
    """Of (MoE layer, expert) pairs, by the probes' scored tokens."""

    total: int
    never_reached: list[tuple[int, int]]


class Quantised(Frozen):
    """How the reference rounded a 16-bit checkpoint's weights."""

    recipe: str
    cost: NonNegativeFloat  # mean absolute change from the 16-bit weights, which is no part of any noise floor
    other_recipe_p99: NonNegativeFloat


class Probes(Frozen):
    dtype: str  # of the run that the log-probabilities come from
    asked_for: int  # the count before probes were added for length and coverage
    floor_from: Annotated[list[str], stored_as("healthy_from")]
    floor_p99: Annotated[NonNegativeFloat, stored_as("healthy_p99")]
    # Each rank's noise floor over that of all ranks, for engines whose lists are short.
    top_by_rank: Annotated[list[NonNegativeFloat], Field(min_length=COMPARED, max_length=COMPARED)] = [1.0] * COMPARED
    quantised: Quantised | None = None
    coverage: Coverage | None
    probes: Annotated[list[Probe], Field(min_length=2)]

    def widened(self, factor: float) -> "Probes":
        """With every noise floor that many times as high."""
        probes = []
        for probe in self.probes:
            others = {"float32_floor": probe.float32_floor, "other_recipe": probe.other_recipe}
            others = {name: floor and _widened(floor, factor) for name, floor in others.items()}
            probes.append(_widened(probe, factor).model_copy(update=others))
        return self.model_copy(update={"probes": probes, "floor_p99": self.floor_p99 * factor})

    @property
    def mean_float32_floor(self) -> float | None:
        floors = [probe.float32_floor.floor_logprob for probe in self.probes if probe.float32_floor]
        return fmean(floors) if floors else None

    @property
    def digest(self) -> str:
        """Of what an engine is asked, so that log-probabilities are never judged against other probes."""
        asked = [(probe.id, probe.digest, probe.tokens) for probe in self.probes]
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]


class Stored(NamedTuple):
    score: float
    digest: str
    gold: str | None


class Evidence(Versioned):
    format: Literal[1, 2, 3] = 3  # each adds optional fields
    engine: EngineReport
    provenance: Provenance
    items: dict[str, Columns]  # empty where the row holds probes alone
    drift: Probes | None

    @model_validator(mode="after")
    def _not_empty(self) -> "Evidence":
        if not (self.items or self.drift):
            raise ValueError("corrupt: it holds neither items nor probes")
        return self

    @property
    def score(self) -> float:
        return 100 * fmean(item.score for item in self.by_id.values()) if self.items else 0.0

    @cached_property
    def by_id(self) -> dict[str, Stored]:
        return {
            f"{leaf}/{row}": Stored(score, digest, columns.gold(index))
            for leaf, columns in self.items.items()
            for index, (row, score, digest) in enumerate(
                zip(columns.rows, columns.scores, columns.digests, strict=True)
            )
        }


@dataclass(frozen=True)
class Reference:
    row: Row
    location: str  # file and line
    evidence: Evidence | None = None
    answers: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    calibrated: "Calibrated | None" = None  # the checkpoint's own probes
    stored: bool = True  # if not, it is a running server's, and `warnings` say all that there is to say of it

    @property
    def items(self) -> dict[str, Stored]:
        return self.evidence.by_id if self.evidence else {}

    @property
    def edited_by(self) -> float:
        """How far the row's number has been moved from its evidence since it was recorded."""
        gap = self.row.accuracy - self.evidence.score if self.evidence and self.items else 0.0
        return gap if abs(gap) > 0.001 else 0.0

    @property
    def drift(self) -> Probes | None:
        return self.evidence.drift if self.evidence else None

    @property
    def probes_digest(self) -> str | None:
        return self.drift.digest if self.drift else None

    @property
    def probes(self) -> list[Probe]:
        return self.drift.probes if self.drift else []


def to_columns(items: Sequence[Item]) -> dict[str, Columns]:
    leaves = defaultdict(list)
    for item in items:
        leaves[split_id(item.id)[0]].append(item)
    return {
        leaf: Columns(
            rows=[split_id(item.id)[1] for item in own],
            scores=[item.score for item in own],
            digests=[item.tokens_hash[:DIGEST_LENGTH] for item in own],
            golds="".join((item.gold_hash or "")[:GOLD_LENGTH] for item in own) or None,
        )
        for leaf, own in leaves.items()
    }
