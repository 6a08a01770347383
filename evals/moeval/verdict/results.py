"""What a verdict says. The result file is these records as JSON."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal

from pydantic import model_validator

from moeval.precision import Precision
from moeval.references.evidence import Coverage
from moeval.runs import EngineReport, Path
from moeval.schema import Frozen, refuse_newer_format

Check = Literal["score", "paired", "drift"]
CHECKS: tuple[Check, ...] = ("score", "paired", "drift")
Scale = Literal["log-probability", "log-odds", "top-k"]
Interval = tuple[float, float]


class Outcome(StrEnum):
    """From best to worst. A case takes the worst of its tasks."""

    PASS = "PASS"
    MEASURED = "MEASURED"
    NOT_COMPARABLE = "NOT COMPARABLE"
    REGRESSION = "REGRESSION"
    ERROR = "ERROR"

    @staticmethod
    def of(findings: "Sequence[Finding]") -> "Outcome":
        if any(finding.failed for finding in findings):
            return Outcome.REGRESSION
        return Outcome.PASS if any(finding.could_fail for finding in findings) else Outcome.MEASURED


EXIT_STATUS = {Outcome.PASS: 0, Outcome.REGRESSION: 1, Outcome.MEASURED: 2, Outcome.NOT_COMPARABLE: 2, Outcome.ERROR: 3}


class Finding(Frozen):
    failed: bool
    could_fail: bool = True  # false when even a model that guesses would pass


class ScoreFinding(Finding):
    reference: float
    threshold: float
    smallest_drop: float


class PairedFinding(Finding):
    lost: list[str]
    gained: list[str]
    difference: float
    interval: Interval
    p_value: float
    alpha: float
    smallest_drop: float | None  # None when the items are too few to show any


class MovedToken(Frozen):
    probe: str
    position: int
    tokens: list[int]  # the few before it, then itself
    reference: float
    measured: float
    rejected_pick: int | None
    text: list[str] = []  # `tokens` decoded: those before it, itself, and the rejected pick if there is one


class DriftFinding(Finding):
    path: Path
    among_items: bool = False  # whether these figures are from the task's batches, or from the probes alone
    probes: int
    top_k: bool = False  # whether the likeliest tokens were compared too
    unread: int = 0  # tokens whose log-probability the engine did not reveal
    scale: Scale = "log-probability"  # of the figures below: the one on which the drift is surer
    distance: float
    healthy: float
    ratio: float  # geometric mean over probes
    lower_bound: float
    multiple: float
    smallest_ratio: float
    tail_limit: float
    tail_probes: list[str]  # the ruined ones
    tail_failed: bool = False
    worst: list[MovedToken]


class Change(Frozen):
    """An item's old result against its new one."""

    id: str
    old_score: float
    new_score: float
    old_text: str | None
    new_text: str | None


class TaskResult(Frozen):
    outcome: Outcome
    items: int = 0
    measured: float | None = None
    interval: Interval | None = None
    metrics: dict[str, float] = {}
    cut_off: int = 0
    truncated: int = 0
    reference: str | None = None  # file and line
    score: ScoreFinding | None = None
    paired: PairedFinding | None = None
    drift: list[DriftFinding] = []
    coverage: Coverage | None = None
    changes: list[Change] = []
    notes: list[str] = []


class Result(Frozen):
    format: Literal[1, 2] = 2  # 2 adds optional fields, and the top-k scale
    model: str
    precision: Precision
    engine: EngineReport | None  # None when the case was refused before it ran
    no_reference: bool
    outcome: Outcome
    tasks: dict[str, TaskResult]
    tokens: int = 0
    seconds: float = 0.0
    next_commands: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        return refuse_newer_format(data, 2)

    @property
    def exit_status(self) -> int:
        return 0 if self.outcome is Outcome.MEASURED and self.no_reference else EXIT_STATUS[self.outcome]
