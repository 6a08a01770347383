"""Splits a night into shards of about equal length. Every shard must come to the same split by itself."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from moeval.formats.result import Outcome
from moeval.store.results import Night


def past_seconds(nights: Iterable[Night]) -> dict[str, float]:
    """Only whole nights count: a machine that holds one shard of a night knows what the others do not."""
    whole = [
        night for night in nights if all(summary.status is not Outcome.NOT_RUN for summary in night.summaries.values())
    ]
    return {case: summary.seconds for night in whole for case, summary in night.summaries.items() if summary.seconds}


def split(tests: Sequence[str], seconds: Mapping[str, float], count: int) -> list[set[str]]:
    """The longest test first, each to the shard with the least so far. A new test counts as a typical one."""
    typical = median([seconds[test] for test in tests if test in seconds] or [1.0])
    shards: list[set[str]] = [set() for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for test in sorted(tests, key=lambda test: (-seconds.get(test, typical), test)):
        load, index = loads[0]
        shards[index].add(test)
        heapq.heapreplace(loads, (load + seconds.get(test, typical), index))
    return shards
