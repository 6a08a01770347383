"""A case over the nights, and the commit at which it went wrong."""

from collections.abc import Sequence
from typing import NamedTuple

from moeval.formats.result import Outcome
from moeval.store.results import Night

_BAD = (Outcome.REGRESSION, Outcome.ERROR, Outcome.NOT_COMPARABLE)


class Onset(NamedTuple):
    position: int  # among the nights
    night: str
    first_bad: str | None
    last_good: str | None


def onset(case: str, nights: Sequence[Night]) -> Onset | None:
    """Where the last night's failure began: the first night that failed in the same way since the last pass."""
    statuses = [summary.status if (summary := night.summaries.get(case)) else None for night in nights]
    if statuses[-1] not in _BAD:
        return None
    good = max((index for index, status in enumerate(statuses) if status is Outcome.PASS), default=-1)
    bad = statuses.index(statuses[-1], good + 1)
    last_good = nights[good].commit_of(case) if good >= 0 else None
    return Onset(bad, nights[bad].name, nights[bad].commit_of(case), last_good)
