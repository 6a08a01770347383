"""What one test has done so far, and the record that it comes to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest

from moeval.report.records import Call, Record, Status
from moeval.report.text import printable
from moeval.suite.fixture import GateFailure
from moeval.verdict.results import Outcome, Result


@dataclass
class Attempt:
    earlier: list[Call]  # from the session that this one resumes
    asked: int = 0  # calls of gate.check, also those that came to no result
    calls: list[Call] = field(default_factory=list)
    runs: dict[str, bytes] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    log: str = ""
    seconds: float = 0.0  # in child processes
    status: Status | None = None
    failed: bool = False
    cause: str = ""

    def add(self, call: Call, runs: dict[str, bytes]) -> None:
        self.calls.append(call)
        self.runs |= runs
        if call.reused:  # once only: a test that runs a case twice means two runs
            self.earlier.remove(next(old for old in self.earlier if old.stamp == call.stamp))
        elif self.earlier:
            self.changed |= {part for part, digest in call.stamp.items() if self.earlier[0].stamp.get(part) != digest}

    def note(self, report: pytest.TestReport, error: BaseException | None, *, waived: bool) -> None:
        """Take in the set-up, the call or the teardown. The first failure stands."""
        if self.failed or (report.passed and report.when != "call"):
            return
        if report.skipped and not hasattr(report, "wasxfail") and (caught := self._failures()):
            error = GateFailure(caught[0])  # the test may have meant to raise it later, so the skip must not bury it
            report.outcome, report.longrepr = "failed", str(error)
        self.failed = report.failed
        if report.failed and isinstance(error, GateFailure):
            self.status, self.cause = Status(error.result.outcome), ""
        elif report.failed:
            self.status, self.cause = Status.ERROR, _cause(error) if error else report.longreprtext
        elif report.skipped and hasattr(report, "wasxfail"):
            self.status, self.cause = Status.XFAIL, report.wasxfail
        elif report.skipped:
            self.status, self.cause = Status.WAIVED if waived else Status.SKIPPED, str(error)
        elif len(self.calls) < self.asked or self._failures():
            self.status, self.cause = Status.XFAIL, "the test caught a failure of gate.check"
        else:
            passed = {call.result.outcome for call in self.calls} == {Outcome.PASS}
            self.status = Status.PASS if passed else Status.MEASURED

    def _failures(self) -> list[Result]:
        return [call.result for call in self.calls if call.result.exit_status]

    def record(self, node_id: str) -> Record:
        return Record(
            id=node_id,
            status=self.status or Status.NOT_RUN,
            failed=self.failed,
            cause=printable(self.cause),
            log=self.log,
            # A reused case keeps its first duration, which is what shards are balanced by.
            seconds=self.seconds + sum(call.seconds for call in self.calls if call.reused),
            calls=self.calls,
            changed=sorted(self.changed),
        )


def properties(record: Record) -> Iterator[tuple[str, object]]:
    """For JUnit."""
    yield "moeval.status", record.status.value
    if record.cause:
        yield "moeval.cause", record.cause
    for call in record.calls:
        for name, task in call.result.tasks.items():
            values: dict[str, float | None] = {"items": task.items, "score": task.measured}
            if task.score:
                values |= {"reference": task.score.reference, "threshold": task.score.threshold}
            if task.paired:
                values |= {"lost": len(task.paired.lost), "gained": len(task.paired.gained)}
            values |= {f"drift.{finding.path}": finding.ratio for finding in task.drift}
            yield f"moeval.{name}.outcome", task.outcome.value
            yield from ((f"moeval.{name}.{key}", round(v, 3)) for key, v in values.items() if v is not None)


def _cause(error: BaseException) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    return (
        line.removeprefix("ERROR  ") if isinstance(error, pytest.fail.Exception) else f"{type(error).__name__}: {line}"
    )
