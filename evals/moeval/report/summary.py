"""A night in a few lines: the closing table, and the words that the page and the Markdown share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moeval.report.records import Record, Status
from moeval.report.text import printable
from moeval.verdict.results import TaskResult

_ALL_ROWS_UP_TO = 30


def pressing_first(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (_rank(record), record.id))


def counts(records: Sequence[Record]) -> dict[Status, int]:
    counted = Counter(record.status for record in records)
    return {status: counted[status] for status in Status if counted[status]}


def tally(records: Sequence[Record]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts(records).items()) or "no cases"


def gaps(records: Sequence[Record], *, judged_elsewhere: bool = False) -> list[str]:
    """What strict mode refuses: ways for a night to be green without having looked."""
    found = [f"{record.id} skipped: {record.cause}" for record in records if record.status is Status.SKIPPED]
    excused = judged_elsewhere and all(record.status in (Status.WAIVED, Status.XFAIL) for record in records)
    return found if excused or any(record.judged for record in records) else [*found, "no case was judged"]


def detail(record: Record) -> str:
    tasks = [_task(name, task) for call in record.calls for name, task in call.result.tasks.items()]
    return printable(record.cause or "; ".join(tasks))


def table(records: Sequence[Record], *, every_row: bool = False) -> Iterator[tuple[Record, str]]:
    """Least pressing first, since the end is what stays on the screen."""
    every_row = every_row or len(records) <= _ALL_ROWS_UP_TO
    shown = [record for record in pressing_first(records) if every_row or record.status is not Status.PASS]
    one_file = len({record.id.partition("::")[0] for record in shown}) == 1
    names = [printable(record.id.split("::", 1)[-1] if one_file else record.id) for record in shown]
    status_width, name_width = max((len(r.status) for r in shown), default=0), max(map(len, names), default=0)
    for record, name in sorted(zip(shown, names, strict=True), key=lambda pair: _rank(pair[0]), reverse=True):
        yield record, f"{record.status:<{status_width}}  {name:<{name_width}}  {detail(record)}"


def next_commands(records: Sequence[Record]) -> list[str]:
    """Those of the most pressing failure that has any."""
    offers = ([c for call in r.calls for c in call.result.next_commands] for r in pressing_first(records) if r.failed)
    return next(filter(None, offers), [])


def _rank(record: Record) -> tuple[bool, int]:
    return not record.failed, list(Status).index(record.status)


def _task(name: str, task: TaskResult) -> str:
    if task.measured is None and not task.drift:
        return f"{name}: {next(iter(task.notes), task.outcome)}"
    parts = [] if task.measured is None else [f"{task.measured:.2f}"]
    if task.score:
        parts.append(f"(threshold {task.score.threshold:.2f})")
    if task.paired and task.paired.failed:
        parts.append(f"{len(task.paired.lost)} lost")
    if task.drift:
        parts.append(f"drift {max(finding.ratio for finding in task.drift):.1f}×")
    return " ".join([name, *parts])
