"""What `moeval compare` finds."""

from typing import Literal

from moeval.formats.result import EXIT_STATUS, Change, Outcome, PairedFinding, ScoreFinding
from moeval.util.schema import Frozen, Versioned


class Paired(Frozen):
    items: int
    a: float
    b: float
    paired: PairedFinding


class Comparison(Versioned):
    format: Literal[1] = 1
    outcome: Outcome
    tasks: dict[str, Paired] = {}
    overall: Paired | None = None
    score: ScoreFinding | None = None  # over all items
    changes: list[Change] = []
    notes: list[str] = []

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.outcome]
