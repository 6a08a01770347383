"""A comparison as plain text."""

from collections.abc import Iterator

from moeval.formats.comparison import Comparison, Paired
from moeval.report import terminal
from moeval.verdict import paired
from moeval.verdict import score as score_check

_FLIPS_SHOWN = 20


def render(comparison: Comparison) -> str:
    return "\n".join(map(terminal.printable, _lines(comparison)))


def _lines(comparison: Comparison) -> Iterator[str]:
    yield f"{comparison.outcome}  B against A"
    if (overall := comparison.overall) and (score := comparison.score):
        rows = comparison.tasks | ({"overall": overall} if len(comparison.tasks) > 1 else {})
        width = max(map(len, [*rows, "task"]))
        yield ""
        yield f"{'task':<{width}}   items       A       B   lost  gained         p"
        yield from (f"{name:<{width}}{_cells(row)}" for name, row in rows.items())
        yield ""
        yield from terminal.statement_lines(score_check.statement(score, overall.b))
        yield from terminal.statement_lines(paired.statement(overall.paired))
        for label, items in (("lost", overall.paired.lost), ("gained", overall.paired.gained)):
            if items and not (label == "lost" and overall.paired.failed):
                more = f" and {len(items) - _FLIPS_SHOWN} more (see --json)" if len(items) > _FLIPS_SHOWN else ""
                yield f"    {label} {', '.join(items[:_FLIPS_SHOWN])}{more}"
    yield from (f"  note     {note}" for note in comparison.notes)


def _cells(row: Paired) -> str:
    finding = row.paired
    counts = f"{len(finding.lost):7}{len(finding.gained):8}{finding.p_value:10.2g}"
    return f"{row.items:8}{row.a:8.2f}{row.b:8.2f}{counts}{'  FAIL' * finding.failed}"
