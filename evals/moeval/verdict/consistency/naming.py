"""Turns the conditions that failed into causes: the fewest that explain them all."""

from collections.abc import Sequence
from typing import NamedTuple

from moeval.formats.causes import Accepted, Cause
from moeval.verdict.consistency.conditions import CONDITIONS, explainers
from moeval.verdict.consistency.differences import Observed, Series
from moeval.verdict.consistency.rules import Verdict, plain_at_fault


class Failure(NamedTuple):
    series: Series
    verdict: Verdict
    kind: str
    words: str

    @property
    def condition(self) -> str:
        return self.series.condition


def failures(observed: Observed, verdicts: Sequence[Verdict]) -> list[Failure]:
    """In the order of the conditions."""
    # Decode alone runs in steps of one token. If a crowd does better, those steps are at fault and decode is not.
    one_token = any((s.condition, s.phase) == ("crowd", "decode") and plain_at_fault(s) for s in observed.series)
    found = []
    for series, verdict in zip(observed.series, verdicts, strict=True):
        kind, words, _ = CONDITIONS[series.condition]
        if series.condition == "again":
            if not observed.cold:
                kind, words = "cached", "when asked again, which may be with a cached prefix"
        elif one_token and series.phase == "decode" and (series.condition == "decode" or plain_at_fault(series)):
            kind, words = "small_steps", "in steps of 1 token"
        elif plain_at_fault(series):
            kind, words = "alone", f"alone in {'prefill' if series.condition == 'decode' else series.phase}"
        found += [Failure(series, verdict, kind, words)] * verdict.failed
    return sorted(found, key=lambda failure: list(CONDITIONS).index(failure.condition))


def acceptance(failure: Failure, among: Sequence[Failure], accepted: Sequence[Accepted]) -> Accepted | None:
    """What is accepted of a condition is accepted of those that it explains, up to the same size."""
    kinds = {failure.kind, *(other.kind for other in among if _explains(other, failure))}
    return next((each for each in accepted if each.cause in kinds and failure.verdict.size <= each.up_to), None)


def causes(failed: Sequence[Failure]) -> list[Cause]:
    unexplained = [failure for failure in failed if not any(_explains(other, failure) for other in failed)]
    found = []
    for kind in dict.fromkeys(failure.kind for failure in unexplained):
        alike = [failure for failure in unexplained if failure.kind == kind]
        at_and_off = {"cached_at_edge", "cached_off_edge"} <= {failure.condition for failure in alike}
        words = "with a cached prefix" if at_and_off and kind == "cached" else alike[0].words
        size = max(f.verdict.size for f in failed if f in alike or any(_explains(other, f) for other in alike))
        found.append(Cause(kind=kind, text=f"the engine differs from itself only {words}", size=size))
    return found


def _explains(first: Failure, second: Failure) -> bool:
    if "alone" in (first.kind, second.kind):
        return second.kind == "alone" and first.kind != "alone"
    if first.condition == "decode" and second.condition not in ("again", "decode") and second.series.phase == "decode":
        return True  # its plain run is in doubt
    return first.condition in explainers(second.condition)
