"""What a check is. The gate, the reports and `--checks` know a check through this alone."""

import sys
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from moeval.formats.capabilities import Capabilities
from moeval.formats.causes import Accepted, Cause
from moeval.formats.evidence import Reference
from moeval.formats.requests import Reply, Request, Tokens
from moeval.formats.result import Finding, StatedFinding, TaskResult
from moeval.formats.run import TaskRun


class Needs(NamedTuple):
    items: bool = False  # the task's own answers; a check that does without them is part of `--quick`
    reference: bool = True


class AskContext(NamedTuple):
    """What a check may know as it names its requests."""

    task: str
    reference: Reference | None
    prompts: Mapping[str, Tokens]  # by item, those that it asked for
    capabilities: Capabilities
    items_run: bool
    reviewing: bool = False  # a refresh is comparing its run with the old row, so one look is enough
    max_length: int = sys.maxsize  # the most tokens that a request may come to hold


class Round(NamedTuple):
    requests: Sequence[tuple[str, Request]]  # each with the item that its prompt is from
    among_items: bool = False  # they ride in the task's own batches, which one round of a check can do


Rounds = Generator[Round, list[Reply], Any]


class JudgeContext(NamedTuple):
    """What a check judges."""

    run: TaskRun
    reference: Reference | None
    checks: Collection[str]
    tasks_in_case: int = 1
    by_item: bool = False  # the items were named one by one: each is shown, and any that is lost fails
    decode: Callable[[list[int]], str] | None = None  # tokens to text, to show them
    accepted: Sequence[Accepted] = ()  # by the row and by the test


@dataclass(frozen=True)
class Judgement:
    stated: Sequence[StatedFinding] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the task's result, for a check that has its own
    notes: Sequence[str] = ()
    errors: Sequence[str] = ()  # why the replies cannot be judged
    causes: Sequence[Cause] = ()  # of its failures, most likely first


class Statement(NamedTuple):
    """One line of a result, with the lines under it."""

    label: str
    finding: Finding | None
    text: str
    details: Sequence[str] = ()
    short: str = ""  # for a line that sums up a whole case
    figures: Mapping[str, float] = {}  # for JUnit


class Check:
    """A subclass defines `judge`, and `prompts` and `ask` if it has requests of its own."""

    name: ClassVar[str]
    needs: ClassVar[Needs] = Needs()

    def prompts(self, reference: Reference | None, sample: Callable[[int], list[str]]) -> list[str]:
        """The items whose prompts it builds on. `sample` gives any number of the task's."""
        return []

    def ask(self, context: AskContext) -> Rounds:
        """Yields rounds, and is sent each one's replies. What it returns is kept in the run."""
        yield from ()

    def kept(self, returned: Any) -> Mapping[str, Any]:
        """The run's fields for what `ask` returned."""
        return {} if returned is None else {"observed": {self.name: returned}}

    def judge(self, context: JudgeContext) -> Judgement:
        raise NotImplementedError

    def describe(self, result: TaskResult) -> Sequence[Statement]:
        """For the fields that are its own. A stated finding describes itself."""
        return ()


def some(names: Sequence[str], shown: int = 5) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")
